# A schedule is one rank's steps for a collective, which an algorithm has written once.

cdef enum:
    KEPT_SCHEDULES = 512
    RECENT_SCHEDULES = 61


@cython.final
cdef class Schedule:
    """The compiled form of a `Plan`."""

    def __cinit__(self, plan, uint64_t key):
        cdef size_t index, most_regions = 0
        cdef list steps = plan.finish()
        self.key, self.memory = key, []
        self.slice_bytes, self.slices_parts = plan.slice_bytes, plan.slices_parts
        self.scratch_bytes, self.riding_bytes = plan.scratch_bytes, plan.riding_bytes
        self.messages, self.records = plan.messages, plan.records
        self.length = len(steps)
        self.steps = <Step*>self.allocate(self.length * sizeof(Step))
        for index in range(self.length):
            self.compile(self.steps + index, steps[index])
            self.depth = max(self.depth, self.steps[index].lag)
            most_regions = max(most_regions, self.steps[index].region_count)
        self.fold_inputs = <const void**>self.allocate(most_regions * sizeof(void*))

    cdef void* allocate(self, size_t size) except NULL:
        self.memory.append(new_block(size))
        return (<Block>self.memory[-1]).data

    cdef int compile(self, Step* step, source) except -1:
        cdef Region* region
        cdef size_t index
        step.action, step.when, step.lag = source.action, source.when, source.lag
        step.peer, step.channel, step.divisor = source.peer, source.channel, source.divisor
        step.message, step.messages = source.message, source.messages
        step.region_count, step.record_count = len(source.regions), len(source.records)
        if step.region_count:
            step.regions = <Region*>self.allocate(step.region_count * sizeof(Region))
        for index, fields in enumerate(source.regions):
            region = step.regions + index
            region.space, region.index, region.place = fields.space, fields.owner, fields.place
            region.part, region.holds_all_parts = fields.part, fields.holds_all_parts
            region.first, region.count, region.blocks = fields.first, fields.width, fields.blocks
            region.origin = fields.origin
        if step.record_count:
            step.records = <int*>self.allocate(step.record_count * sizeof(int))
        for index, record in enumerate(source.records):
            step.records[index] = record
        return 0


@cython.final
cdef class Schedules:
    """The schedules in use. One serves all sizes up to the same power of two."""

    def __cinit__(self, planner):
        self.planner = planner
        self.known = {}
        self.recent = [None] * RECENT_SCHEDULES  # found without making an int of the key

    cdef inline Schedule find(self, int kind, uint32_t root, uint64_t nbytes, Phase phase,
                              bint is_half):
        cdef uint64_t bits = 0
        while nbytes > <uint64_t>32 << bits:
            bits += 1
        cdef uint64_t key = <uint64_t>root << 14 | bits << 8 | <int>phase << 5 | is_half << 4 | kind
        cdef Schedule schedule = <Schedule>PyList_GET_ITEM(self.recent, key % RECENT_SCHEDULES)
        if schedule is not None and schedule.key == key:
            return schedule
        schedule = <Schedule>self.known.get(key)
        if schedule is None:
            plan = self.planner(COLLECTIVES[kind], root, <uint64_t>32 << bits, phase, is_half)
            if len(self.known) == KEPT_SCHEDULES:
                del self.known[next(iter(self.known))]
            schedule = self.known[key] = Schedule(plan, key)
        self.recent[key % RECENT_SCHEDULES] = schedule
        return schedule
