# The engine's side of a communicator: the routes to its ranks, and its messages.


@cython.final
cdef class Route:
    pass


@cython.final
cdef class Group(Sequencer):
    def __cinit__(self, Engine engine not None, supervisor, int rank, int size, tuple contexts):
        self.engine = engine
        self.rank = rank
        self.size = size
        self.contexts = contexts
        self.routes = [None] * size
        self.departures = {}

    cpdef int check_rank(self, rank, str role) except -1:
        cdef int overflow = 0
        cdef long plain = PyLong_AsLongAndOverflow(rank, &overflow) if type(rank) is int else -1
        if 0 <= plain < self.size:
            return plain
        try:
            index = PyNumber_Index(rank)
        except TypeError:
            raise TypeError(f"{role} must be a rank, not {rank!r}") from None
        if not 0 <= index < self.size:
            raise ValueError(f"{role} is {index}, and the ranks are 0 to {self.size - 1}")
        return index

    cdef inline Route route(self, rank, str role):
        cdef int overflow = 0
        cdef long index = PyLong_AsLongAndOverflow(rank, &overflow) if type(rank) is int else -1
        if 0 <= index < self.size and <object>PyList_GET_ITEM(self.routes, index) is not None:
            return <Route>PyList_GET_ITEM(self.routes, index)
        return self.find_route(self.check_rank(rank, role))

    cdef Route find_route(self, int rank):
        cdef Route route = <Route>self.routes[rank]
        if route is None:
            route = Route.__new__(Route)
            endpoint, route.first_context = critical_call(self.supervisor.route, (rank,))
            route.channel = (<EndpointBase?>endpoint).channel
            route.departure = self.departures.get(rank)
            self.routes[rank] = route
        return route

    cdef inline Mailbox mailbox(self, Traffic traffic, source):
        cdef Context context = <Context>PyTuple_GET_ITEM(self.contexts, <int>traffic)
        if context.error is not None or source is ANY:
            return context.anyone
        return self.route(source, "source").channel.receiver.mailbox_for(context.number)

    cpdef Request send(self, Traffic traffic, data, dest, tag, complete=LOCAL):
        cdef Route route = self.route(dest, "dest")
        if route.departure is not None:
            return new_request(self.engine, ended_operation(self.engine, FAILED, route.departure))
        return route.channel.sender.send(route.first_context + <int>traffic, data, tag, complete)

    cdef Request receive(self, Traffic traffic, Style style, buffer, source, tag, mask):
        cdef Mailbox mailbox = self.mailbox(traffic, source)
        cdef Request request = start_receive(mailbox, style, buffer, tag, mask)
        if PyDict_GET_SIZE(self.departures) and mailbox.inflow is not None and traffic == MESSAGES:
            departure = (<Route>self.routes[source]).departure
            if departure is not None:
                self.end_messages_with(source, departure)
        return request

    def recv_message(self, Traffic traffic, source, tag):
        return self.receive(traffic, RETURN_MESSAGE, None, source, tag, None)

    def recv(self, Traffic traffic, source, tag):
        return self.receive(traffic, RETURN_DATA, None, source, tag, None)

    @critical
    def end_messages_with(self, int rank, error):
        """No more messages go to or come from `rank`. Those that have come can still be read."""
        self.departures[rank] = error
        if self.routes[rank] is not None:
            (<Route>self.routes[rank]).departure = error
            self.mailbox(MESSAGES, rank).fail_receives(error)

    def busy_endpoints(self):
        """The endpoints on which a message of this communicator has not left yet."""
        cdef Route route
        return [
            route.channel.peer.endpoint for route in self.routes if route is not None and any([
                (<Send>send).context == route.first_context + MESSAGES
                for send in route.channel.sender.queued_sends()
            ])
        ]
