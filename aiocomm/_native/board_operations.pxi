# What ranks on one host do in each step of a board.

cdef enum:
    ONE_STEP_BYTES = 16 * KiB  # over all ranks: up to this, each rank reduces everything itself
    SHORT_SLICE = 16 * KiB
    STEPS_TO_FILL_PIPELINE = 8


@cython.final
cdef class BoardExchange(BoardOperation):
    cdef bytes payload
    cdef list payloads

    cdef int stage(self) except -1:
        cdef Board board = self.board
        cdef size_t length = len(self.payload)
        aio_board_slot_of(board.shared, board.rank, board.step + 1).length = length
        memcpy(board.parcel_of(board.rank, board.step + 1, length), <char*>self.payload, length)
        return 0

    cdef int collect(self) except -1:
        cdef Board board = self.board
        cdef aio_board_slot* slot
        cdef uint64_t length
        cdef int rank
        self.payloads = []
        for rank in range(board.size):
            slot = aio_board_slot_of(board.shared, rank, board.step)
            length = (<volatile uint64_t*>&slot.length)[0]
            if length > AIO_BOARD_STAGE:
                raise ProtocolError("a rank on this host published more than fits")
            self.payloads.append(board.parcel_of(rank, board.step, length)[:length])
        return 0

    cdef object result(self):
        return self.payloads


@cython.final
cdef class BoardAllreduce(BoardOperation):
    """A small one takes one step. A large one goes in chunks, cut into a slice for each rank.

    A stage then holds the others' slices of one chunk, for them to reduce, and in the rank's own
    place its reduced slice of the chunk before, for them to copy.
    """

    cdef Reduction reduction
    cdef Operand input, target
    cdef Arithmetic arithmetic
    cdef size_t slice
    cdef int divisor

    cdef inline size_t offset_of(self, uint64_t chunk, int rank) noexcept:
        return (chunk * self.board.size + rank) * self.slice

    cdef int stage(self) except -1:
        cdef Board board = self.board
        cdef size_t offset, length = self.input.nbytes
        cdef int rank
        if self.slice == 0:
            self.input.read(0, board.parcel_of(board.rank, board.step + 1, length), length)
            return 0
        for rank in range(board.size):
            offset = self.offset_of(self.round, rank)
            if rank != board.rank:
                length = self.input.clip(offset, self.slice)
                self.input.read(offset, board.next_stage() + rank * self.slice, length)
        return 0

    cdef int collect(self) except -1:
        cdef Board board = self.board
        cdef const void* inputs[AIO_BOARD_MAX_RANKS]
        cdef size_t offset, length = self.input.nbytes
        cdef int rank
        if self.slice == 0:
            for rank in range(board.size):
                inputs[rank] = board.parcel_of(rank, board.step, length)
            if self.target is not None and length:
                self.fold(0, length, NULL, inputs)
            return 0
        if self.round and self.target is not None:
            self.copy_reduced_slices(self.round - 1)
        offset = self.offset_of(self.round, board.rank)
        length = self.input.clip(offset, self.slice)
        if length:
            gather_inputs(board, self.input, offset, length, self.slice, inputs)
            self.fold(offset, length, board.next_stage() + board.rank * self.slice, inputs)
        return 0

    cdef inline void fold(self, size_t offset, size_t length, char* copy,
                          const void** inputs) noexcept:
        fold_into(
            self.reduction, self.target, offset, length, copy, inputs, self.board.size,
            self.divisor, self.board.spare.data,
        )

    cdef void copy_reduced_slices(self, uint64_t chunk) noexcept:
        cdef Board board = self.board
        cdef size_t offset
        cdef int rank
        for rank in range(board.size):
            offset = self.offset_of(chunk, rank)
            if rank != board.rank:
                self.target.write(
                    offset, board.stage_of(rank) + rank * self.slice,
                    self.target.clip(offset, self.slice), self.target.nbytes,
                )

    cdef object result(self):
        return None if self.arithmetic is None else self.arithmetic.result()


cdef void gather_inputs(Board board, Operand own, size_t offset, size_t length, size_t slice,
                        const void** inputs) noexcept:
    """Point at every rank's contribution to this rank's slice."""
    cdef int rank
    for rank in range(board.size):
        inputs[rank] = board.stage_of(rank) + board.rank * slice
    inputs[board.rank] = own.flat(offset, length)
    if inputs[board.rank] == NULL:
        own.read(offset, board.spare.data, length)
        inputs[board.rank] = board.spare.data


cdef inline size_t widest_slice(size_t slices) noexcept:
    return AIO_BOARD_STAGE // slices // ALIGNMENT * ALIGNMENT


cdef BoardAllreduce new_board_allreduce(Board board, Reduction reduction, Operand source,
                                        Operand target, int divisor):
    cdef BoardAllreduce operation = BoardAllreduce.__new__(BoardAllreduce)
    cdef size_t share = (source.nbytes + board.size - 1) // board.size
    operation.reduction = reduction
    operation.input = source
    operation.target = target
    operation.divisor = divisor
    operation.rounds = 1
    if source.nbytes * board.size > ONE_STEP_BYTES:
        operation.slice = min(round_up(share, ALIGNMENT), widest_slice(board.size))
        operation.rounds += (share + operation.slice - 1) // operation.slice
    return operation


@cython.final
cdef class BoardShuffle(BoardOperation):
    """In each step, the next slice of every piece. One `outgoing` piece is for all ranks."""

    cdef list outgoing, incoming
    cdef size_t slice, total
    cdef Reduction reduction  # with it, what comes in is reduced into `target`
    cdef Operand target
    cdef int divisor

    cdef int stage(self) except -1:
        cdef Board board = self.board
        cdef size_t length, offset = self.round * self.slice
        cdef Py_ssize_t index, count = len(self.outgoing)
        cdef Operand piece
        for index in range(count):
            piece = <Operand>self.outgoing[index]
            if piece is not None and (count == 1 or index != board.rank):
                length = piece.clip(offset, self.slice)
                piece.read(offset, board.next_stage() + index * self.slice, length)
        return 0

    cdef int collect(self) except -1:
        cdef Board board = self.board
        cdef const void* inputs[AIO_BOARD_MAX_RANKS]
        cdef size_t length, offset = self.round * self.slice
        cdef int rank, place = board.rank if len(self.outgoing) > 1 else 0
        cdef Operand piece, own = <Operand>self.outgoing[place]
        if self.reduction is not None:
            length = own.clip(offset, self.slice)
            if length:
                gather_inputs(board, own, offset, length, self.slice, inputs)
                fold_into(
                    self.reduction, self.target, offset, length, NULL, inputs, board.size,
                    self.divisor, board.spare.data,
                )
            return 0
        for rank in range(board.size):
            piece = <Operand>self.incoming[rank]
            length = 0 if piece is None else piece.clip(offset, self.slice)
            if length and rank == board.rank:
                piece.copy_range(own, offset, length, self.total)
            elif length:
                piece.write(offset, board.stage_of(rank) + place * self.slice, length, self.total)
        return 0


cdef BoardShuffle new_board_shuffle(Board board, list outgoing, list incoming, size_t longest):
    cdef BoardShuffle operation = BoardShuffle.__new__(BoardShuffle)
    cdef Operand piece
    if len(incoming) != board.size or len(outgoing) not in (1, board.size):
        raise ValueError("there must be one piece for each rank")
    for piece in outgoing + incoming:
        if piece is not None and piece.nbytes > longest:
            raise ProtocolError("a rank understated the size of its data")
    for piece in incoming:
        operation.total += 0 if piece is None else piece.nbytes
    operation.outgoing = outgoing
    operation.incoming = incoming
    # Several steps even for a middling size, so that writing one overlaps reading the last.
    operation.slice = min(
        max(round_up(longest // STEPS_TO_FILL_PIPELINE, ALIGNMENT), <size_t>SHORT_SLICE),
        widest_slice(len(outgoing)),
    )
    operation.rounds = max(1, (longest + operation.slice - 1) // operation.slice)
    return operation
