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
