/* The shared segment through which a communicator's ranks on one host run collectives.
 *
 * Ranks go through numbered steps together. In each, a rank writes its own stage, publishes its
 * slot, waits for every other slot and then reads the other stages. Even and odd steps have
 * separate slots and stages: whoever has published step s has finished reading step s - 1, so
 * after the wait of step s that memory is free for step s + 1, and no closing barrier is needed.
 */
#ifndef AIOCOMM_BOARD_H
#define AIOCOMM_BOARD_H

#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

#define AIO_BOARD_MAX_RANKS 248
#define AIO_BOARD_STAGE ((size_t)1 << 20)
#define AIO_BOARD_INLINE 24

typedef struct {
    uint8_t kind, op, type, flags;
    uint32_t root;
    uint64_t count, rows;
} aio_signature;

typedef struct {
    _Alignas(128) _Atomic uint64_t step;
    aio_signature signature;
    uint64_t length;
    char payload[AIO_BOARD_INLINE];
} aio_board_slot;

typedef struct {
    /* For each sleeping rank, one more than the rank that it waits for. */
    _Alignas(4096) _Atomic uint32_t sleeps_on[AIO_BOARD_MAX_RANKS];
    /* The first step of the operation, if any, that a rank gave up while its array was exposed. */
    _Atomic uint64_t withdrew_from[AIO_BOARD_MAX_RANKS];
    _Alignas(4096) aio_board_slot slots[AIO_BOARD_MAX_RANKS][2];
} aio_board;

static inline size_t aio_board_size(int ranks) {
    return sizeof(aio_board) + (size_t)ranks * 2 * AIO_BOARD_STAGE;
}

static inline aio_board_slot *aio_board_slot_of(aio_board *board, int rank, uint64_t step) {
    return &board->slots[rank][step & 1];
}

static inline char *aio_board_stage(aio_board *board, int rank, uint64_t step) {
    return (char *)(board + 1) + ((size_t)rank * 2 + (step & 1)) * AIO_BOARD_STAGE;
}

static inline int aio_board_arrived(aio_board *board, int rank, uint64_t step) {
    return atomic_load_explicit(&aio_board_slot_of(board, rank, step)->step,
                                memory_order_acquire) == step;
}

/* Follow it with aio_board_take_sleeper for every other rank. The fences pair as in ring.h. */
static inline void aio_board_publish(aio_board *board, int rank, uint64_t step) {
    atomic_store_explicit(&aio_board_slot_of(board, rank, step)->step, step, memory_order_release);
    atomic_thread_fence(memory_order_seq_cst);
}

static inline int aio_board_take_sleeper(aio_board *board, int sleeper, int rank) {
    uint32_t expected = (uint32_t)rank + 1;
    return atomic_load_explicit(&board->sleeps_on[sleeper], memory_order_relaxed) == expected &&
           atomic_compare_exchange_strong(&board->sleeps_on[sleeper], &expected, 0);
}

/* Returns whether `rank` may sleep until `missing` publishes `step`. */
static inline int aio_board_sleep(aio_board *board, int rank, int missing, uint64_t step) {
    atomic_store_explicit(&board->sleeps_on[rank], (uint32_t)missing + 1, memory_order_relaxed);
    atomic_thread_fence(memory_order_seq_cst);
    return !aio_board_arrived(board, missing, step);
}

static inline void aio_board_wake(aio_board *board, int rank) {
    if (atomic_load_explicit(&board->sleeps_on[rank], memory_order_relaxed))
        atomic_store_explicit(&board->sleeps_on[rank], 0, memory_order_relaxed);
}

/* As in a seqlock: a reader that saw a write made after the withdrawal also sees the withdrawal. */
static inline void aio_board_withdraw(aio_board *board, int rank, uint64_t first_step) {
    atomic_store_explicit(&board->withdrew_from[rank], first_step, memory_order_relaxed);
    atomic_thread_fence(memory_order_seq_cst);
}

static inline int aio_board_has_withdrawn(aio_board *board, int rank, uint64_t first_step) {
    atomic_thread_fence(memory_order_acquire);
    return atomic_load_explicit(&board->withdrew_from[rank], memory_order_relaxed) == first_step;
}

#endif
