# The caller's side of a call that has streams: its results, an async iterable argument, or both.
#
# A subscription is such a call too. Results end with the call's reply, and an upload with a frame.

# Subscriptions wait for no handler, so their tags have the code of a name that none should have.
cdef str NAME_OF_SUBSCRIPTIONS = "aiocomm.topics"


@cython.final
cdef class StreamingCall(Operation):
    cdef str name(self):
        return "call"

    cdef Pollable source(self):
        return self.call.source()

    cdef int run(self) except -1:
        if self.state != PENDING or self.call.state == PENDING:
            return 0
        if self.task is not None:
            return self.upload.close()  # the user's iterable is closed before the call returns
        return self.conclude(self.call.state, self.call.outcome)

    @critical
    def on_task_done(self, task):
        self.task = None
        if self.scheduler.forked:
            return
        if task.cancelled():
            if self.upload.is_open:
                self.abort(StateError("the call's async iterable was cancelled before its end"))
        elif task.exception() is not None:
            if self.state != PENDING:
                log.warning("a cancelled call's iterable raised", exc_info=task.exception())
            self.abort(task.exception())
        elif self.upload.is_open:
            self.call.peer.send_control(FRAME_END, self.upload.number, 0)
        self.upload.close()
        self.run()

    cdef int abort(self, error) except -1:
        return self.conclude(FAILED, error)

    cdef bint cancel(self) except -1:
        if self.state != PENDING:
            return False
        self.conclude(CANCELLED, None)
        return True

    cdef int conclude(self, State state, outcome) except -1:
        if self.state != PENDING:
            return 0
        self.settle(state, outcome)
        self.call.set_waiter(None)
        self.call.cancel()
        if self.upload is not None:
            self.upload.close()
        if self.results is not None and state != CANCELLED:  # only its reader cancels it
            self.results.end(outcome if state == FAILED else None)
        return 0


@cython.final
cdef class StreamingCaller:
    def __cinit__(self, Caller caller, StreamTable streams, Dispatcher dispatcher):
        self.caller = caller
        self.streams = streams
        self.dispatcher = dispatcher
        self.early_calls = []

    cdef object call(self, name, str kind, tuple arguments, dict keywords, upload_place):
        """Returns a request for ONE_RESULT, and otherwise the reader of the results."""
        cdef Inlet results = None
        cdef Spout upload = None
        cdef bint subscribes = kind == WAIT_WHEN_SLOW or kind == SKIP_WHEN_SLOW
        cdef uint32_t number
        cdef Terms terms
        cdef Request request
        if not isinstance(name, str):
            raise TypeError(f"a name is a str, not a {type(name).__name__}")
        if self.peer_lacks_streams:
            raise self.unsupported()
        items = None
        if type(upload_place) is int:
            items = arguments[upload_place]
            arguments = (*arguments[:upload_place], None, *arguments[upload_place + 1:])
        elif upload_place is not None:
            items, keywords = keywords[upload_place], {**keywords, upload_place: None}

        # The streams are open before the call leaves, since the peer may answer at once. Encoding
        # the arguments runs the user's code, so it is left out of the section.
        enter_section()
        try:
            number = self.streams.unused_number()
            if kind != ONE_RESULT:
                share = SHARE_OF_SUBSCRIPTION if subscribes else SHARE_OF_STREAM
                results = self.streams.open_inlet(number, share, kind == SKIP_WHEN_SLOW)
            if items is not None:
                upload = Spout.__new__(Spout)
                self.streams.open_outlet(upload, upload_of(number), 0, 0)
            terms = new_terms(str(name), kind, number, results, upload_place)
            code = code_of_name(NAME_OF_SUBSCRIPTIONS if subscribes else terms.name)
            suspension = suspend_sections()
            try:
                request = self.caller.start(
                    terms.name, code, [terms.written(), keywords or None, *arguments], False
                )
            finally:
                resume_sections(suspension)
            return self.start(<Call>operation_behind(request), terms, results, upload, items)
        except BaseException:
            for stream in results, upload:
                if stream is not None:
                    (<Operation>stream).cancel()
            raise
        finally:
            leave_section()

    cdef object start(self, Call call, Terms terms, Inlet results, Spout upload, items):
        cdef StreamingCall whole = StreamingCall.__new__(StreamingCall)
        whole.scheduler = call.scheduler
        whole.call, whole.results, whole.upload = call, results, upload
        call.set_waiter(whole)
        if results is not None:
            results.set_call(whole)
        if upload is not None:
            whole.task = self.dispatcher.run_upload(pour(items, upload))
            whole.task.add_done_callback(whole.on_task_done)
            upload.set_task(whole.task)
        if self.early_calls is not None:
            self.early_calls.append(whole)
        whole.run()
        if results is None:
            return new_request(whole.scheduler, whole)
        return reader_of(results, terms.subscribes())

    cdef object unsupported(self):
        return NotSupportedError(
            f"{self.caller.sender.peer.name} runs a release of aiocomm without streams and topics; "
            "upgrade it"
        )

    cdef int on_handshake(self, bint peer_has_streams) except -1:
        calls, self.early_calls = self.early_calls or [], None
        self.peer_lacks_streams = not peer_has_streams
        if self.peer_lacks_streams:
            for call in calls:
                (<StreamingCall>call).abort(self.unsupported())
        return 0
