/* Round trips with nothing but what the machine needs. Rank 0 speaks first. */
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <sys/socket.h>

typedef struct {
    _Alignas(128) _Atomic uint64_t count;
    char payload[8];
} flag;

static void raise_flag(flag *own, const char *source) {
    memcpy(own->payload, source, sizeof own->payload);
    atomic_store_explicit(&own->count, own->count + 1, memory_order_release);
}

void through_flags(flag *flags, int rank, const char *source, char *target, long rounds) {
    flag *own = flags + rank, *other = flags + !rank;
    while (rounds--) {
        if (rank == 0) raise_flag(own, source);
        while (atomic_load_explicit(&other->count, memory_order_acquire) != own->count + rank) {}
        memcpy(target, other->payload, sizeof other->payload);
        if (rank == 1) raise_flag(own, source);
    }
}

void through_socket(int fd, int rank, const char *source, char *target, long size, long rounds) {
    for (long step = rank; step < 2 * rounds + rank; step++)
        for (long done = 0; done < size;) {
            long count = step % 2 ? recv(fd, target + done, size - done, MSG_DONTWAIT)
                                  : send(fd, source + done, size - done, MSG_DONTWAIT);
            if (count == 0) return;
            if (count > 0) done += count;
        }
}
