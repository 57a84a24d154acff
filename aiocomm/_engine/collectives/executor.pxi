# Runs schedules. Every collective goes through here, on every transport.
#
# A schedule says what to do with one slice of the data. The executor goes through it once for each
# slice, and a step with a lag of n works on the slice that the first step had n iterations before.
# So while one slice waits for the network, the next ones are being prepared.
#
# A collective has one or two phases, each with a schedule:
#
#   moving data   OPENING passes the envelopes and small payloads. COPYING moves the rest, or on one
#                 host READING may have the kernel copy it.
#   reducing      COPYING. If the inputs on one host are shared arrays, MAPPING and then READING.
#
# If any rank cannot read the others' memory, all start again with COPYING.

cdef enum:
    WORTH_MAPPING = 8 * KiB

cdef enum:  # the flags of a note, beside AIO_DIGESTS_DIFFER
    SHARED_INPUT = 2
    PRIVATE_INPUT = 4
    IN_PLACE = 8
    UNREADABLE = 16
    FORBIDDEN = 32  # unreadable, and likely to stay so
    ADVICE_SHIFT = 8  # the higher bits say at which sizes to pull

cdef enum:  # what a step gives in place of the bytes that it has gone through
    BLOCKED = -1
    RELOADED = -2


@cython.final
cdef class Run(Operation):
    """One rank's share of a collective."""

    cdef str name(self):
        return COLLECTIVES[self.signature.kind]

    cdef uint64_t byte_count(self) noexcept:
        cdef uint64_t total = 0
        if self.arithmetic is not None and self.signature.kind != KIND_GROW:
            return self.arithmetic.source.nbytes
        if self.plan is not None and self.plan.payloads is not None:
            for payload in self.plan.payloads:
                if payload is not None:
                    total += (<CollectivePayload>payload).contents.nbytes
        return total

    cdef Pollable source(self):
        return self.executor.messages.awaited or self.executor.segment

    cdef int run(self) except -1:
        cdef PlanExecutor executor = self.executor
        if self.state != PENDING or executor.is_advancing:
            return 0
        if self.sequel is not None:
            return self.follow_sequel()
        try:
            executor.is_advancing = True
            try:
                if executor.current is not self:
                    executor.begin(self)
                is_done = executor.advance()
            finally:
                executor.is_advancing = False
            if self.cut_state == PENDING and not is_done:
                return 0
            if self.cut_state != PENDING:
                state, outcome = self.cut_state, self.cut_outcome
            elif self.plan is not None:
                state, outcome = FINISHED, self.plan.result()
            elif self.make_sequel is not None:
                if self.arithmetic.source.flat(0, 1)[0]:
                    return self.start_sequel()
                state, outcome = FINISHED, None
            else:
                state = FINISHED
                outcome = None if self.arithmetic is None else self.arithmetic.result()
        except Exception as error:
            state, outcome = FAILED, error
        except BaseException as error:
            self.end(FAILED, AbortedError(f"the collective was interrupted by {error!r}"))
            raise
        return self.end(state, outcome)

    cdef int start_sequel(self) except -1:
        self.executor.finish()
        self.sequel = new_inline_task(self.scheduler, self.make_sequel(None), "grow")
        self.sequel.set_waiter(self)
        self.sequel.run()
        return self.follow_sequel()

    cdef int follow_sequel(self) except -1:
        cdef InlineTask sequel = self.sequel
        if sequel is None or sequel.state == PENDING:
            return 0
        self.sequel = None
        return self.end(sequel.state, sequel.outcome)

    cdef int abort(self, error) except -1:
        return self.stop(FAILED, error)

    cdef bint cancel(self) except -1:
        if self.state != PENDING:
            return False
        self.stop(CANCELLED, None)
        return True

    cdef int stop(self, State state, outcome) except -1:
        if self.sequel is not None:
            self.sequel.interrupt(outcome if state == FAILED else asyncio.CancelledError())
            return self.follow_sequel()
        if self.executor.current is not self or not self.executor.is_advancing:
            return self.end(state, outcome)
        # Starting a send can carry out a cancellation that a finalizer asked for.
        if self.cut_state == PENDING:
            self.cut_state, self.cut_outcome = state, outcome
        return 0

    cdef int end(self, State state, outcome) except -1:
        if self.executor.current is self:
            self.executor.finish()
        self.make_sequel = None
        if loans:  # which should not last for as long as the request is held
            drop_after_section((self.arithmetic, self.plan))
            self.arithmetic = self.plan = None
        if self.is_collective:
            return self.executor.group.conclude(self, state, outcome)
        return self.settle(state, outcome)

    cdef int recycle(self) except -1:
        self.executor.spare = self
        self.executor = self.outcome = self.arithmetic = self.plan = None
        return 0


@cython.final
cdef class PlanExecutor:
    """`planner` is a Planner. It may be replaced once the ranks know where they all run."""

    def __cinit__(self, Group group not None, planner):
        self.group = group
        self.scheduler = group.scheduler
        self.schedules = Schedules(planner)
        self.workspace = Workspace(group.size)
        self.messages = StepMessages(group, self.workspace)
        self.stall_timer = StallTimer(self.scheduler, group.supervisor.on_stall)

    def settle_in(self, planner, SharedSegment segment, PeerMemory peers):
        """Start to use this host's `segment`, if there is one. Nothing may be running."""
        self.schedules = Schedules(planner)
        self.segment = segment
        self.workspace.share(segment, peers)
        self.is_one_host = segment is not None and segment.steps.ranks == self.group.size
        self.may_pull = self.may_map = self.is_one_host
        if self.is_one_host and self.group.rank == 0:
            self.pull_gauge = PullGauge()

    @critical
    def close(self):
        """Every collective must have ended."""
        self.stall_timer.stop()
        if self.segment is not None:
            self.segment.close()
        self.segment = None
        self.workspace = Workspace(self.group.size)
        self.messages = StepMessages(self.group, self.workspace)

    def running(self):
        """The number and the signature of the run that is under way, or None."""
        if self.current is None:
            return None
        return self.runs, (<char*>&self.current.signature)[:sizeof(Signature)]

    # Starting.

    cdef inline Run new_run(self, int kind, uint32_t root, Arithmetic arithmetic,
                            ExchangePlan plan):
        cdef Run run
        if is_unheld(<PyObject*>self.spare):
            run, self.spare = self.spare, None
            run.state, run.abandoned, run.is_collective = PENDING, False, False
            memset(&run.signature, 0, sizeof(Signature))
        else:
            run = Run.__new__(Run)
            run.scheduler = self.scheduler
        run.executor = self
        run.arithmetic, run.plan = arithmetic, plan
        run.kind = run.signature.kind = kind
        run.signature.root = root
        run.signature.flags = self.group.reproducible
        if arithmetic is not None:
            arithmetic.sign(&run.signature)
        return run

    cdef inline Request start_collective(self, int kind, uint32_t root, Arithmetic arithmetic,
                                         ExchangePlan plan):
        cdef Run run = self.new_run(kind, root, arithmetic, plan)
        run.is_collective = True
        return self.group.enqueue(run)

    cdef inline Request start_grow(self, bint flag, make_sequel):
        """Give None if no rank has set `flag`, and else the result of `make_sequel(None)`."""
        if self.flag is None:
            self.flag = Arithmetic(np.zeros(1, np.uint8), "max")
            self.flag.aim(self.flag.array, self.flag.array)
        cdef Run run = self.new_run(KIND_ALLREDUCE, 0, self.flag, None)
        run.signature.kind = KIND_GROW
        run.flag, run.make_sequel, run.is_collective = flag, make_sequel, True
        return self.group.enqueue(run)

    @critical
    def start_part(self, str name, arguments, uint32_t root=0, bytes signature=None):
        """Start the collective `name` for the coroutine of the collective that is under way.

        `arguments` is an Arithmetic or an ExchangePlan. The ranks compare `signature`, if given.
        """
        cdef bint is_move = isinstance(arguments, ExchangePlan)
        cdef Run run = self.new_run(
            COLLECTIVES.index(name), root, None if is_move else arguments,
            arguments if is_move else None,
        )
        if signature is not None:
            if <size_t>len(signature) != sizeof(Signature):
                raise ValueError("the signature has the wrong size")
            memcpy(&run.signature, PyBytes_AS_STRING(signature), sizeof(Signature))
        request = new_request(self.scheduler, run)
        run.run()
        return request

    cdef int begin(self, Run run) except -1:
        cdef Arithmetic arithmetic = run.arithmetic
        self.current = run
        self.runs += 1
        self.digest = digest_of(&run.signature)
        self.note = aio_summary(self.digest, 0, PRIVATE_INPUT)
        self.has_published = False
        if run.make_sequel is not None:
            arithmetic.source.flat(0, 1)[0] = run.flag
        self.workspace.begin(arithmetic, run.plan)
        if self.segment is not None:
            memcpy(self.segment.next_profile(), &run.signature, sizeof(Signature))
        if arithmetic is None:
            self.load(Phase.OPENING, 0)
            if run.plan is not None and self.is_one_host:
                rest = run.plan.longest_rest(self.schedule.riding_bytes)
                self.note.most = (rest + PAGE - 1) // PAGE
                if self.pull_gauge is not None:
                    self.note.flags |= self.pull_gauge.advice_for(run.kind) << ADVICE_SHIFT
            return 0
        if (
            arithmetic.source.nbytes >= WORTH_MAPPING and self.may_map and run.kind != KIND_SCAN
            and self.workspace.peers.announce_input(arithmetic.source)
        ):
            self.note.flags = SHARED_INPUT
            return self.load(Phase.MAPPING, 0)
        return self.load(Phase.COPYING, arithmetic.source.nbytes)

    cdef int load(self, Phase phase, size_t total) except -1:
        cdef Run run = self.current
        cdef Arithmetic arithmetic = run.arithmetic
        cdef size_t start, longest = total
        if run.kind == KIND_REDUCE_SCATTER and total:
            longest = arithmetic.part(0, self.group.size, &start)
        cdef Schedule schedule = self.schedules.find(
            run.kind, 0 if run.kind == KIND_ALLGATHER else run.signature.root, longest, phase,
            arithmetic is not None and arithmetic.reduction.is_half,
        )
        self.phase, self.schedule = phase, schedule
        self.iteration = self.position = 0
        self.workspace.load(schedule, longest if schedule.slices_parts else total)
        if schedule.messages:
            self.messages.load()
        if schedule.records and run.plan is not None:
            self.workspace.records.begin(schedule, run.plan.payloads)
        elif schedule.records and arithmetic is not None:
            own = payload_of_bytes(arithmetic.source, FORMAT_BYTES, UINT64_MAX)
            self.workspace.records.begin(schedule, [own])
        return 0

    cdef bint load_next(self) except -1:
        """A schedule has ended. Returns whether another follows."""
        cdef Run run = self.current
        if self.phase == Phase.MAPPING:
            in_place = self.segment.steps.summary.flags & IN_PLACE
            self.load(
                Phase.READING_IN_PLACE if in_place else Phase.READING, run.arithmetic.source.nbytes
            )
            return True
        if run.plan is None:
            return False
        if self.phase != Phase.OPENING:
            if self.pull_gauge is not None:
                self.pull_gauge.stop()
            return False
        run.plan.land(self.workspace.records.starts, self.schedule.riding_bytes)
        cdef size_t rest = run.plan.longest
        cdef bint pulls = False
        if self.is_one_host:
            # Ranks that go through the segment's steps together must agree on the number of slices.
            rest = <size_t>self.segment.steps.summary.most * PAGE
            pulls = advises_pull(self.segment.steps.summary.flags >> ADVICE_SHIFT, rest)
        if rest == 0:
            return False
        self.load(Phase.READING if pulls and self.may_pull else Phase.COPYING, rest)
        if self.pull_gauge is not None:
            self.pull_gauge.start(run.kind, rest)
        return True

    # Running.

    cdef bint advance(self) except -1:
        """Go on until the run is done, must wait, or has had its share of the loop's time."""
        cdef const Step* step
        cdef uint64_t slice, slices
        cdef ssize_t outcome
        cdef size_t effort = 0
        while True:
            slices = self.workspace.slices
            if self.position == self.schedule.length:
                self.position = 0
                self.iteration += 1
                if self.iteration >= slices + self.schedule.depth and not self.load_next():
                    return True
                continue
            step = self.schedule.steps + self.position
            slice = self.iteration - step.lag  # wraps round until the first slice has got here
            if slice >= slices or (step.when == When.FIRST and slice != 0) or (
                step.when == When.LAST and slice != slices - 1
            ):
                self.position += 1
                continue
            if effort >= EFFORT_PER_CLOCK_READ:
                if self.scheduler.spend(effort):
                    self.scheduler.make_runnable(self.current)
                    return False
                effort = 0
            outcome = self.perform(step, slice)
            if self.current.cut_state != PENDING:
                return False
            if outcome == BLOCKED:
                self.stall_timer.watch(self.runs)
                return False
            if outcome != RELOADED:
                self.position += 1
                effort += outcome

    cdef inline ssize_t perform(self, const Step* step, uint64_t slice) except -3:
        cdef Workspace workspace = self.workspace
        cdef const Region* staged = step.regions
        cdef Action action = step.action
        cdef ssize_t pulled
        if action == Action.SYNC:
            return self.synchronise()
        elif action == Action.COPY:
            return workspace.copy(step, slice)
        elif action == Action.FOLD:
            return workspace.fold(step, slice)
        elif action == Action.SHOW_RECORD:
            workspace.records.show(
                step.records[0], self.segment.next_stage() + staged.place, self.segment
            )
        elif action == Action.READ_RECORD:
            workspace.records.find_at(
                step.records[0], self.segment.stage_of(staged.index) + staged.place
            )
        elif action == Action.PUBLISH:
            self.publish()
        elif action == Action.SEND or action == Action.SEND_RECORDS:
            return EFFORT_OF_FRAME + self.messages.send(step, slice, self.digest)
        elif action == Action.RECEIVE or action == Action.RECEIVE_RECORDS:
            self.messages.receive(step, slice, self.digest)
        elif action == Action.WAIT:
            if not self.messages.arrived_or_wait(step, slice, self.current):
                return BLOCKED
        elif action == Action.MAP_INPUTS:
            if not workspace.peers.map_inputs(self.current.arithmetic.source.nbytes):
                self.note.flags |= UNREADABLE | FORBIDDEN
            if self.current.arithmetic.is_in_place():
                self.note.flags |= IN_PLACE
        elif action == Action.EXPOSE:
            if not workspace.expose(step):
                self.note.flags |= UNREADABLE
        elif not self.note.flags & UNREADABLE:  # Action.PULL
            if not workspace.peers.recognise(staged[1].index):
                self.note.flags |= UNREADABLE | FORBIDDEN
                return 0
            pulled = workspace.pull(step, slice)
            if pulled >= 0:
                return pulled
            self.note.flags |= UNREADABLE
        return 0

    cdef inline int publish(self) except -1:
        self.segment.publish(self.note)
        self.note.flags = 0
        self.has_published = True
        return 0

    cdef ssize_t synchronise(self) except -3:
        if not self.has_published:
            self.publish()
        if not self.segment.passed_or_wait(self.current):
            return BLOCKED
        self.has_published = False
        cdef uint32_t flags = self.segment.steps.summary.flags
        if flags & AIO_DIGESTS_DIFFER:
            self.raise_mismatch()
        if not (flags & UNREADABLE or (flags & SHARED_INPUT and flags & PRIVATE_INPUT)):
            return 0
        if self.current.plan is not None:
            self.may_pull &= not flags & FORBIDDEN
            self.load(Phase.COPYING, self.workspace.total)
        else:
            self.may_map &= not flags & FORBIDDEN
            self.load(Phase.COPYING, self.current.arithmetic.source.nbytes)
        return RELOADED

    cdef int raise_mismatch(self) except -1:
        cdef SharedSegment segment = self.segment
        cdef int index
        raise self.group.supervisor.mismatch_on_host(
            [segment.profile_of(index)[:sizeof(Signature)] for index in range(segment.steps.ranks)]
        )

    cdef int finish(self) except -1:
        self.current = None
        self.stall_timer.watch(0)
        if self.segment is not None:
            self.segment.stop_waiting()
        self.messages.end()
        self.workspace.end()
        return 0
