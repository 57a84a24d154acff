# Socket calls that never block and never raise SIGPIPE. On failure they return -1 and set errno.

from libc.string cimport memset
from posix.uio cimport iovec


cdef extern from "<sys/socket.h>" nogil:
    struct msghdr:
        iovec* msg_iov
        size_t msg_iovlen
    ssize_t send(int fd, const void* data, size_t length, int flags)
    ssize_t recv(int fd, void* data, size_t length, int flags)
    ssize_t sendmsg(int fd, const msghdr* message, int flags)
    int shutdown(int fd, int how)
    int setsockopt(int fd, int level, int option, const void* value, unsigned int length)
    enum: MSG_DONTWAIT, MSG_NOSIGNAL, SHUT_RDWR

cdef extern from "<netinet/in.h>":
    enum: IPPROTO_TCP

cdef extern from "<netinet/tcp.h>":
    enum: TCP_CORK

cdef extern from "<sys/ioctl.h>" nogil:
    int ioctl(int fd, unsigned long request, ...)

cdef extern from "<linux/sockios.h>":
    enum: SIOCOUTQ


cdef inline ssize_t socket_send(int descriptor, const void* data, size_t length) noexcept nogil:
    return send(descriptor, data, length, MSG_DONTWAIT | MSG_NOSIGNAL)


cdef inline ssize_t socket_send_parts(int descriptor, iovec* parts, size_t count) noexcept nogil:
    cdef msghdr message
    memset(&message, 0, sizeof(message))
    message.msg_iov = parts
    message.msg_iovlen = count
    return sendmsg(descriptor, &message, MSG_DONTWAIT | MSG_NOSIGNAL)


cdef inline ssize_t socket_receive(int descriptor, void* data, size_t room) noexcept nogil:
    return recv(descriptor, data, room, MSG_DONTWAIT)


cdef inline void socket_cork(int descriptor, int is_corked) noexcept nogil:
    """A corked socket sends only full packets, and the rest when it is uncorked or after 200 ms."""
    setsockopt(descriptor, IPPROTO_TCP, TCP_CORK, &is_corked, sizeof(is_corked))


cdef inline void socket_shut_down(int descriptor) noexcept nogil:
    shutdown(descriptor, SHUT_RDWR)


cdef inline bint has_unacknowledged_bytes(int descriptor) noexcept nogil:
    cdef int count = 0
    return ioctl(descriptor, SIOCOUTQ, &count) == 0 and count != 0
