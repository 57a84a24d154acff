# Reading the memory of the other ranks on this host where it lies, with no staging.
#
# A shared array is mapped. Any other memory can be copied by the kernel, if it allows that.

cdef enum:
    KNOWN_SLABS = 8  # for each rank


@cython.final
cdef class OwnSlab:
    pass


@cython.final
cdef class PeerMemory:
    """`slab_at(address, nbytes)` finds a slab of ours; `map_slab(process, descriptor, inode)` maps
    a peer's, or gives None."""

    def __cinit__(self, SharedSegment segment not None, slab_at, map_slab):
        self.segment = segment
        self.slab_at = slab_at
        self.map_slab = map_slab
        self.own_slabs = []
        self.mapped_slabs = [{} for _ in range(segment.steps.ranks)]
        self.secret = int.from_bytes(os.urandom(8))

    # Shared arrays.

    cdef OwnSlab slab_holding(self, const char* data, size_t nbytes):
        cdef OwnSlab slab
        for slab in self.own_slabs:
            if slab.memory.data <= data < slab.memory.data + slab.memory.size:
                return slab
        found = self.slab_at(<size_t>data, nbytes)
        if found is None:
            return None
        slab = OwnSlab.__new__(OwnSlab)
        slab.memory, slab.location.descriptor, slab.location.inode = found
        slab.location.process = getpid()
        self.own_slabs.append(slab)
        del self.own_slabs[:-KNOWN_SLABS]
        return slab

    cdef bint announce_input(self, Operand source) except -1:
        """If `source` is a shared array, say where in the next step. Returns whether it is."""
        cdef const char* data = source.flat(0, source.nbytes) if live_map_parts else NULL
        cdef OwnSlab slab = None if data == NULL else self.slab_holding(data, source.nbytes)
        if slab is None:
            return False
        slab.location.offset = data - slab.memory.data
        memcpy(
            self.segment.next_profile() + sizeof(Signature), &slab.location, sizeof(InputLocation)
        )
        return True

    cdef bint map_inputs(self, size_t nbytes) except -1:
        """Fill `inputs` from what every rank has just announced. Returns whether that worked."""
        cdef InputLocation where
        cdef MemoryMap memory
        cdef dict mapped
        cdef int rank
        for rank, mapped in enumerate(self.mapped_slabs):
            if rank == self.segment.steps.rank:
                continue
            memcpy(&where, self.segment.profile_of(rank) + sizeof(Signature), sizeof(where))
            if where.inode not in mapped:
                if len(mapped) == KNOWN_SLABS:
                    del mapped[next(iter(mapped))]
                mapped[where.inode] = self.map_slab(where.process, where.descriptor, where.inode)
            memory = mapped[where.inode]
            if memory is None:
                del mapped[where.inode]
                return False
            if where.offset > memory.size or nbytes > memory.size - where.offset:
                raise ProtocolError("a rank on this host pointed outside its shared memory")
            self.inputs[rank] = memory.data + where.offset
        return True

    # Private memory.

    cdef void announce_identity(self) noexcept:
        cdef Identity own = Identity(self.secret, <size_t>&self.secret, getpid())
        memcpy(self.segment.next_profile() + sizeof(Signature), &own, sizeof(own))

    cdef bint recognise(self, int rank) noexcept:
        """Whether the kernel lets us read `rank`, which has just announced its identity.

        In another PID namespace its process id may name another process, so the secret is read.
        """
        cdef Identity claimed
        cdef uint64_t found = 0
        if self.processes[rank] == 0:
            memcpy(&claimed, self.segment.profile_of(rank) + sizeof(Signature), sizeof(claimed))
            read_process_memory(claimed.process, claimed.secret_address, <char*>&found, 8)
            if found == claimed.secret:
                self.processes[rank] = claimed.process
        return self.processes[rank] != 0
