/* What the fabric's C code needs of Linux. */
#ifndef AIOCOMM_FABRIC_CALLS_H
#define AIOCOMM_FABRIC_CALLS_H

#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

/* A child does not inherit it, so a fork cannot move pages that a device has been told of. */
static inline char *aio_map_unforked(size_t size) {
    void *data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) return NULL;
    madvise(data, size, MADV_DONTFORK);
    return data;
}

static inline void aio_ring_eventfd(int descriptor) { eventfd_write(descriptor, 1); }

/* Whether the peer has closed the connection, whatever is still unread. */
static inline bool aio_has_hung_up(int socket) {
    struct pollfd question = {socket, 0x2000, 0}; /* POLLRDHUP, which needs _GNU_SOURCE */
    return poll(&question, 1, 0) > 0;
}

typedef struct aio_socket {
    int descriptor;
    ino_t inode;
    struct aio_socket *next;
} aio_socket;

static inline ino_t aio_inode_of(int descriptor) {
    struct stat status;
    return fstat(descriptor, &status) ? 0 : status.st_ino;
}

/* Add to `found` the IP sockets that an epoll descriptor watches, by itself or through others. */
static inline aio_socket *aio_watched_sockets(int epoll, aio_socket *found) {
    char line[256];
    snprintf(line, sizeof line, "/proc/self/fdinfo/%d", epoll);
    FILE *watched = fopen(line, "re");
    if (!watched) return found;
    for (int descriptor; fgets(line, sizeof line, watched);) {
        struct sockaddr_storage address;
        socklen_t size = sizeof address;
        aio_socket *added;
        if (sscanf(line, "tfd: %d", &descriptor) != 1) continue;
        if (getsockname(descriptor, (struct sockaddr *)&address, &size)) {
            found = aio_watched_sockets(descriptor, found);
        } else if (address.ss_family != AF_UNIX && (added = malloc(sizeof *added))) {
            *added = (aio_socket){descriptor, aio_inode_of(descriptor), found};
            found = added;
        }
    }
    fclose(watched);
    return found;
}

static inline bool aio_is_listening(int socket) {
    int listens = 0;
    socklen_t size = sizeof listens;
    getsockopt(socket, SOL_SOCKET, SO_ACCEPTCONN, &listens, &size);
    return listens;
}

/* Close those that are still open, and free the list. */
static inline void aio_close_leftovers(aio_socket *sockets) {
    for (aio_socket *next; sockets; sockets = next) {
        next = sockets->next;
        if (aio_inode_of(sockets->descriptor) == sockets->inode) close(sockets->descriptor);
        free(sockets);
    }
}

#endif
