# Reading another process's memory, which the kernel allows to those who could debug it.

from libc.stdint cimport uint64_t
from posix.uio cimport iovec


cdef extern from "<sys/uio.h>" nogil:
    ssize_t process_vm_readv(int process, const iovec* local, unsigned long local_count,
                             const iovec* remote, unsigned long remote_count, unsigned long flags)


cdef inline ssize_t read_process_memory(int process, uint64_t address, char* to,
                                        size_t length) noexcept nogil:
    """Returns how many bytes it read, or -1 with errno set."""
    cdef iovec local = iovec(to, length), remote = iovec(<void*>address, length)
    return process_vm_readv(process, &local, 1, &remote, 1, 0)


cdef inline ssize_t read_marked_memory(int process, uint64_t mark_address, uint64_t* mark,
                                       uint64_t address, char* to, size_t length) noexcept nogil:
    """Also read a mark that shows which process it was. Returns less than 0 if not even that.

    It is one call, so the process id cannot pass to another process between the two reads.
    """
    cdef iovec local[2]
    cdef iovec remote[2]
    local[0] = iovec(mark, sizeof(uint64_t))
    remote[0] = iovec(<void*>mark_address, sizeof(uint64_t))
    local[1], remote[1] = iovec(to, length), iovec(<void*>address, length)
    return process_vm_readv(process, local, 2, remote, 2, 0) - <ssize_t>sizeof(uint64_t)
