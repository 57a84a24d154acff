/* Bulk copies. */
#ifndef AIOCOMM_COPY_H
#define AIOCOMM_COPY_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* A destination this large will not stay in the cache, so it is written past it. */
#define AIO_UNCACHED_BYTES ((size_t)16 << 20)
#define AIO_BULK_BYTES 1024

void aio_copy_bulk(char *to, const char *from, size_t length, int past_cache);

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

void aio_copy_for_peer(aio_gauge *gauge, char *to, const char *from, size_t length);

#endif
