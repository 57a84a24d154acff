"""Decides whether a call that was sent to a pool's process runs there.

The call has a cell in memory that both processes share, which holds the call's number. Whichever
of them first swaps that number for zero has the call: the process to run it, or the pool to cancel
it or to send it elsewhere. No method releases the GIL, so each is atomic among threads too.
"""

cimport cython
from cpython.buffer cimport PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport uint64_t


cdef extern from *:
    bint compare_and_swap "__sync_bool_compare_and_swap"(uint64_t* cell, uint64_t old, uint64_t new)
    uint64_t load "__atomic_load_n"(uint64_t* cell, int order)
    void store "__atomic_store_n"(uint64_t* cell, uint64_t value, int order)
    int ACQUIRE "__ATOMIC_ACQUIRE"
    int RELEASE "__ATOMIC_RELEASE"

cdef enum:
    CELL_BITS = 17  # the low bits of a number are the index of its cell

TABLE_BYTES = sizeof(uint64_t) << CELL_BITS

cdef uint64_t last_serial = 0


@cython.final
cdef class ClaimTable:
    cdef Py_buffer memory
    cdef list free_cells
    cdef uint64_t cells_in_use
    cdef bint is_released
    cdef uint64_t last_cell  # it stands for all, once the memory is gone

    def __cinit__(self, memory):
        PyObject_GetBuffer(memory, &self.memory, PyBUF_WRITABLE)
        if self.memory.len != TABLE_BYTES:
            raise ValueError(f"a claim table has {TABLE_BYTES} bytes")
        self.free_cells = []

    def __dealloc__(self):
        PyBuffer_Release(&self.memory)

    def release_memory(self):
        self.is_released = True
        PyBuffer_Release(&self.memory)

    cdef inline uint64_t* cell_of(self, uint64_t number) noexcept:
        if self.is_released:
            return &self.last_cell
        return <uint64_t*>self.memory.buf + (number & ((1 << CELL_BITS) - 1))

    cpdef bint take(self, uint64_t number) noexcept:
        return compare_and_swap(self.cell_of(number), number, 0)

    cdef uint64_t open(self) except 0:
        global last_serial
        cdef uint64_t index = self.free_cells.pop() if self.free_cells else self.cells_in_use
        if index >> CELL_BITS:
            raise OverflowError("the claim table is full")
        self.cells_in_use += 1
        last_serial += 1
        cdef uint64_t number = last_serial << CELL_BITS | index
        store(self.cell_of(number), number, RELEASE)
        return number

    cdef int close(self, uint64_t number) except -1:
        self.free_cells.append(number & ((1 << CELL_BITS) - 1))
        self.cells_in_use -= 1
        return 0


cdef class Claim:
    cdef ClaimTable table  # while the call is on offer there
    cdef readonly uint64_t number
    cdef readonly bint is_cancelled
    cdef bint is_taken

    def offer(self, ClaimTable table not None):
        if self.is_cancelled:
            return False
        self.number = table.open()
        self.table = table
        return True

    cpdef bint has_started(self) except -1:
        if self.table is not None and load(self.table.cell_of(self.number), ACQUIRE) != self.number:
            self.is_taken = True
            self.leave_table()
        return self.is_taken

    cpdef bint withdraw(self) except -1:
        if self.table is not None and self.table.take(self.number):
            self.leave_table()
        return not self.has_started()

    def cancel(self):
        self.is_cancelled = self.withdraw()
        return self.is_cancelled

    cdef int leave_table(self) except -1:
        cdef ClaimTable table = self.table
        self.table = None
        return table.close(self.number)
