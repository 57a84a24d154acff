/* The word through which a sender and a receiver agree on how much of an extent was picked up.
 *
 * An extent is bytes that the receiver reads from the sender's own memory. The word holds a position
 * that only grows, from one extent to the next, and flags. The receiver reads a slice and then
 * advances the word, and the slice counts only if that succeeds. It fails once the sender has closed
 * the word, so nothing counts that was read after the sender took its buffer back.
 */
#ifndef AIOCOMM_PICKUP_H
#define AIOCOMM_PICKUP_H

#include <stdatomic.h>
#include <stdint.h>

#define AIO_PICKUP_CLOSED 1
#define AIO_PICKUP_FORBIDDEN 2 /* the receiver will never be able to read this sender */
#define AIO_PICKUP_FLAG_BITS 2

typedef struct {
    _Atomic uint64_t word;
} aio_pickup;

static inline uint64_t aio_pickup_position(uint64_t word) { return word >> AIO_PICKUP_FLAG_BITS; }

static inline uint64_t aio_pickup_look(aio_pickup *pickup) {
    return atomic_load_explicit(&pickup->word, memory_order_acquire);
}

/* The sender's side. The frame that describes the extent publishes the opening. */

static inline void aio_pickup_open(aio_pickup *pickup, uint64_t position) {
    atomic_store_explicit(&pickup->word, position << AIO_PICKUP_FLAG_BITS, memory_order_relaxed);
}

static inline uint64_t aio_pickup_close(aio_pickup *pickup) {
    return atomic_fetch_or(&pickup->word, AIO_PICKUP_CLOSED);
}

/* The receiver's side. */

static inline int aio_pickup_is_open_at(aio_pickup *pickup, uint64_t position) {
    return aio_pickup_look(pickup) == position << AIO_PICKUP_FLAG_BITS;
}

/* Returns whether the word was still open at `position`. */
static inline int aio_pickup_advance(aio_pickup *pickup, uint64_t position, uint64_t length,
                                     int flags) {
    uint64_t expected = position << AIO_PICKUP_FLAG_BITS;
    uint64_t advanced = (position + length) << AIO_PICKUP_FLAG_BITS | (uint64_t)flags;
    return atomic_compare_exchange_strong(&pickup->word, &expected, advanced);
}

#endif
