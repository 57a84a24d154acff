/* What the fabric's C code needs of Linux. */
#ifndef AIOCOMM_FABRIC_CALLS_H
#define AIOCOMM_FABRIC_CALLS_H

#include <dirent.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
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

/* Shut down every IP socket that an epoll descriptor watches, by itself or through others. */
static inline void aio_shut_down_watched_sockets(int epoll) {
    char line[256];
    snprintf(line, sizeof line, "/proc/self/fdinfo/%d", epoll);
    FILE *watched = fopen(line, "re");
    if (!watched) return;
    for (int descriptor; fgets(line, sizeof line, watched);) {
        struct sockaddr_storage address;
        socklen_t size = sizeof address;
        if (sscanf(line, "tfd: %d", &descriptor) != 1) continue;
        if (getsockname(descriptor, (struct sockaddr *)&address, &size))
            aio_shut_down_watched_sockets(descriptor);
        else if (address.ss_family != AF_UNIX)
            shutdown(descriptor, SHUT_RDWR);
    }
    fclose(watched);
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

/* Stop the listener at `address`, and list it with the sockets that it has accepted. */
static inline aio_socket *aio_stop_accepting(const void *address, size_t address_size) {
    aio_socket *found = NULL, *added;
    DIR *descriptors = opendir("/proc/self/fd");
    for (int pass = 0; descriptors && pass < 2; pass++, rewinddir(descriptors)) {
        for (struct dirent *entry; (entry = readdir(descriptors));) {
            struct sockaddr_storage own = {0};
            int descriptor = atoi(entry->d_name), listens = 0;
            socklen_t size = sizeof own, flag_size = sizeof listens;
            if (getsockname(descriptor, (struct sockaddr *)&own, &size) || size != address_size ||
                memcmp(&own, address, size))
                continue;
            getsockopt(descriptor, SOL_SOCKET, SO_ACCEPTCONN, &listens, &flag_size);
            if (listens) shutdown(descriptor, SHUT_RDWR);
            if (pass == 1 && (added = malloc(sizeof *added))) {
                *added = (aio_socket){descriptor, aio_inode_of(descriptor), found};
                found = added;
            }
        }
    }
    if (descriptors) closedir(descriptors);
    return found;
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
