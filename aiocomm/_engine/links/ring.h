/* A single-producer, single-consumer ring of frames in shared memory.
 *
 * Each frame takes one cache-line slot. A short payload sits in the slot; a longer one goes to
 * the bulk area, at a place that both sides work out alike, so no offset is read from the peer.
 *
 * Sleeping follows one rule on both sides: set your flag, fence, look again. Whoever makes
 * progress publishes it, fences and looks at the flag. So at least one of the two sees the other.
 */
#ifndef AIOCOMM_RING_H
#define AIOCOMM_RING_H

#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

#include "pickup.h"

#define AIO_RING_SLOTS 2048
#define AIO_RING_HEADER 24
#define AIO_RING_INLINE 32
#define AIO_RING_CONTROL 4096
/* The reader reports its position this often. A full ring holds many times as much. */
#define AIO_RING_REPORT_SLOTS 128
#define AIO_RING_REPORT_BYTES 65536

typedef struct {
    _Atomic uint64_t sequence;
    char header[AIO_RING_HEADER];
    char payload[AIO_RING_INLINE];
} aio_slot;

/* 128 bytes apart, because processors fetch cache lines in pairs. */
typedef struct {
    _Alignas(128) _Atomic uint64_t slots_read;
    _Atomic uint64_t bulk_read;
    _Alignas(128) _Atomic uint32_t reader_asleep;
    _Alignas(128) _Atomic uint32_t writer_asleep;
    _Alignas(128) aio_pickup pickup;
} aio_ring_control;

/* One side's private view. */
typedef struct {
    aio_ring_control *control;
    aio_slot *slots;
    char *bulk;
    uint64_t bulk_size; /* a power of two */
    uint64_t slot_position, bulk_position;
    uint64_t slots_read, bulk_read; /* as last seen by the writer, or reported by the reader */
} aio_ring;

static inline size_t aio_ring_size(size_t bulk_size) {
    return AIO_RING_CONTROL + AIO_RING_SLOTS * sizeof(aio_slot) + bulk_size;
}

static inline void aio_ring_open(aio_ring *ring, char *memory, size_t bulk_size) {
    memset(ring, 0, sizeof *ring);
    ring->control = (aio_ring_control *)memory;
    ring->slots = (aio_slot *)(memory + AIO_RING_CONTROL);
    ring->bulk = (char *)(ring->slots + AIO_RING_SLOTS);
    ring->bulk_size = bulk_size;
}

static inline aio_slot *aio_ring_slot(const aio_ring *ring) {
    return ring->slots + ring->slot_position % AIO_RING_SLOTS;
}

/* A payload never wraps: one that would starts the next lap. */
static inline uint64_t aio_ring_bulk_start(const aio_ring *ring, size_t length) {
    uint64_t left = ring->bulk_size - (ring->bulk_position & (ring->bulk_size - 1));
    return length <= left ? ring->bulk_position : ring->bulk_position + left;
}

static inline uint64_t aio_ring_bulk_end(const aio_ring *ring, size_t length) {
    if (length <= AIO_RING_INLINE) return ring->bulk_position;
    return aio_ring_bulk_start(ring, length) + ((length + 63) & ~(size_t)63);
}

/* Where the payload of the current slot is. `length` must be at most a quarter of the bulk area. */
static inline char *aio_ring_payload(const aio_ring *ring, size_t length) {
    if (length <= AIO_RING_INLINE) return aio_ring_slot(ring)->payload;
    return ring->bulk + (aio_ring_bulk_start(ring, length) & (ring->bulk_size - 1));
}

/* A line that the other core has used takes hundreds of nanoseconds to come, so ask early. */
static inline const void *aio_ring_slot_ahead(const aio_ring *ring, int slots) {
    return ring->slots + (ring->slot_position + slots) % AIO_RING_SLOTS;
}

static inline const void *aio_ring_bulk_ahead(const aio_ring *ring, int lines) {
    return ring->bulk + ((ring->bulk_position + 64 * lines) & (ring->bulk_size - 1));
}

static inline void aio_claim_line(const void *line) {
#if defined(__x86_64__)
    __asm__ __volatile__("prefetchw %0" : : "m"(*(const char *)line));
#else
    __builtin_prefetch(line, 1);
#endif
}

static inline int aio_take_sleeper(_Atomic uint32_t *flag) {
    atomic_thread_fence(memory_order_seq_cst);
    return atomic_load_explicit(flag, memory_order_relaxed) &&
           atomic_exchange_explicit(flag, 0, memory_order_relaxed);
}

static inline void aio_announce_sleep(_Atomic uint32_t *flag) {
    atomic_store_explicit(flag, 1, memory_order_relaxed);
    atomic_thread_fence(memory_order_seq_cst);
}

static inline void aio_retract_sleep(_Atomic uint32_t *flag) {
    if (atomic_load_explicit(flag, memory_order_relaxed))
        atomic_store_explicit(flag, 0, memory_order_relaxed);
}

static inline aio_pickup *aio_ring_pickup(const aio_ring *ring) { return &ring->control->pickup; }

/* The writer's side. */

static inline int aio_ring_fits(const aio_ring *ring, size_t length) {
    return ring->slot_position - ring->slots_read < AIO_RING_SLOTS &&
           aio_ring_bulk_end(ring, length) - ring->bulk_read <= ring->bulk_size;
}

static inline int aio_ring_has_room(aio_ring *ring, size_t length) {
    if (aio_ring_fits(ring, length)) return 1;
    ring->slots_read = atomic_load_explicit(&ring->control->slots_read, memory_order_acquire);
    ring->bulk_read = atomic_load_explicit(&ring->control->bulk_read, memory_order_acquire);
    return aio_ring_fits(ring, length);
}

/* How many bytes before `bulk_position` the reader may still read. The rest is the writer's. */
static inline uint64_t aio_ring_bulk_in_use(aio_ring *ring) {
    uint64_t read = atomic_load_explicit(&ring->control->bulk_read, memory_order_acquire);
    return ring->bulk_position - read < ring->bulk_size ? ring->bulk_position - read
                                                        : ring->bulk_size;
}

/* Publish the frame whose payload has been written. Returns whether to wake the reader. */
static inline int aio_ring_publish(aio_ring *ring, const void *header, size_t length) {
    aio_slot *slot = aio_ring_slot(ring);
    memcpy(slot->header, header, AIO_RING_HEADER);
    ring->bulk_position = aio_ring_bulk_end(ring, length);
    atomic_store_explicit(&slot->sequence, ++ring->slot_position, memory_order_release);
    int is_asleep = aio_take_sleeper(&ring->control->reader_asleep);
    aio_claim_line(aio_ring_slot_ahead(ring, 4));
    if (length > AIO_RING_INLINE) aio_claim_line(aio_ring_bulk_ahead(ring, 4));
    return is_asleep;
}

/* Returns whether the writer may sleep until there is room for `length`. */
static inline int aio_ring_writer_sleep(aio_ring *ring, size_t length) {
    aio_announce_sleep(&ring->control->writer_asleep);
    return !aio_ring_has_room(ring, length);
}

static inline void aio_ring_writer_wake(aio_ring *ring) {
    aio_retract_sleep(&ring->control->writer_asleep);
}

/* The reader's side. */

static inline int aio_ring_readable(const aio_ring *ring) {
    return atomic_load_explicit(&aio_ring_slot(ring)->sequence, memory_order_acquire) ==
           ring->slot_position + 1;
}

/* For a reader that is behind. One that is not would take these lines from the writer. */
static inline void aio_ring_read_ahead(const aio_ring *ring) {
    __builtin_prefetch(aio_ring_slot_ahead(ring, 2));
    __builtin_prefetch(aio_ring_bulk_ahead(ring, 2));
}

/* Copy the header out, so that what is checked is what is used. */
static inline void aio_ring_header(const aio_ring *ring, void *header) {
    memcpy(header, aio_ring_slot(ring)->header, AIO_RING_HEADER);
    atomic_signal_fence(memory_order_seq_cst);
}

/* Call it after making progress that the writer may be waiting for. */
static inline int aio_ring_must_wake_writer(aio_ring *ring) {
    return aio_take_sleeper(&ring->control->writer_asleep);
}

/* Step past the frame just read. Returns whether to wake the writer. */
static inline int aio_ring_consume(aio_ring *ring, size_t length) {
    ring->bulk_position = aio_ring_bulk_end(ring, length);
    ring->slot_position++;
    if (ring->slot_position - ring->slots_read < AIO_RING_REPORT_SLOTS &&
        ring->bulk_position - ring->bulk_read < AIO_RING_REPORT_BYTES)
        return 0;
    ring->slots_read = ring->slot_position;
    ring->bulk_read = ring->bulk_position;
    atomic_store_explicit(&ring->control->bulk_read, ring->bulk_read, memory_order_release);
    atomic_store_explicit(&ring->control->slots_read, ring->slots_read, memory_order_release);
    return aio_ring_must_wake_writer(ring);
}

/* Returns whether the reader may sleep. */
static inline int aio_ring_reader_sleep(aio_ring *ring) {
    aio_announce_sleep(&ring->control->reader_asleep);
    return !aio_ring_readable(ring);
}

static inline void aio_ring_reader_wake(aio_ring *ring) {
    aio_retract_sleep(&ring->control->reader_asleep);
}

#endif
