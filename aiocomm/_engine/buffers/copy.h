/* Chooses how to copy: with memcpy or the bulk kernel, and through the cache or past it. */
#ifndef AIOCOMM_COPY_H
#define AIOCOMM_COPY_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "aiocomm/_system/linux/clock.h"

/* A destination this large will not stay in the cache, so it is written past it. */
#define AIO_UNCACHED_BYTES ((size_t)16 << 20)
/* From this size up, whether it would depends on what else uses the cache. */
#define AIO_MAYBE_UNCACHED_BYTES ((size_t)4 << 20)
#define AIO_BULK_BYTES 1024

/* The kernel from aiocomm._kernels.copy. span.pxi sets it when the engine is imported. */
static void (*aio_copy_bulk)(char *to, const char *from, size_t length, int past_cache);

/* Copy `length` bytes, which are part of a transfer of `total`. They must not overlap. */
static inline void aio_copy(char *to, const char *from, size_t length, size_t total) {
    if (length >= AIO_BULK_BYTES)
        aio_copy_bulk(to, from, length, total >= AIO_UNCACHED_BYTES);
    else if (length)
        memcpy(to, from, length);
}

/* What it has lately cost to write memory that another core reads, in picoseconds a byte.
 *
 * Between cores that share a cache, writing through it is fastest. Between cores that do not,
 * writing past it is up to three times faster. A virtual machine's cores move, so it is measured.
 */
typedef struct {
    uint32_t cost[2]; /* by past_cache */
    uint32_t previous, copies;
    int past_cache;
} aio_gauge;

#define AIO_GAUGED_BYTES ((size_t)16 << 10)
#define AIO_COPIES_PER_PROBE 64

/* Writing past the cache is chosen if it takes less than `percent` of the time. */
static void aio_copy_gauged(aio_gauge *gauge, char *to, const char *from, size_t length,
                            int percent) {
    int is_probe = ++gauge->copies % AIO_COPIES_PER_PROBE == 0;
    int past_cache = gauge->past_cache ^ is_probe;
    uint64_t started = aio_now();
    aio_copy_bulk(to, from, length, past_cache);
    uint32_t cost = (uint32_t)((aio_now() - started) * 1000 / length);
    if (!is_probe) {
        /* The lesser of two, since one may have been interrupted. */
        gauge->cost[past_cache] = cost < gauge->previous ? cost : gauge->previous;
        gauge->previous = cost;
        return;
    }
    gauge->cost[past_cache] = cost;
    gauge->past_cache = 100 * (uint64_t)gauge->cost[1] < percent * (uint64_t)gauge->cost[0];
}

static inline void aio_copy_for_peer(aio_gauge *gauge, char *to, const char *from, size_t length) {
    /* Writing past the cache also slows the reader, so it must win clearly. */
    aio_copy_gauged(gauge, to, from, length, 67);
}

/* Copy part of a transfer of `total` bytes to where it is going to stay. */
static inline void aio_copy_to_keep(aio_gauge *gauge, char *to, const char *from, size_t length,
                                    size_t total) {
    if (length >= AIO_GAUGED_BYTES && total >= AIO_MAYBE_UNCACHED_BYTES && total < AIO_UNCACHED_BYTES)
        aio_copy_gauged(gauge, to, from, length, 100);
    else
        aio_copy(to, from, length, total);
}

static inline void aio_gauge_probe_next(aio_gauge *gauge) {
    gauge->copies = AIO_COPIES_PER_PROBE - 1;
}

#endif
