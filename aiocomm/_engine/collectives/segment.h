/* The shared segment through which a communicator's ranks on one host run collectives.
 *
 * Ranks go through numbered steps together. In each, a rank writes its own stage, publishes a note,
 * waits until all have published and then reads the other stages. Even and odd steps have separate
 * stages: whoever has published step s has finished reading step s - 1, so after the wait of step s
 * that memory is free for step s + 1, and no closing barrier is needed.
 *
 * A few ranks read each other's notes. More ranks count themselves in at the nodes of a tree. The
 * last to reach a node merges the notes below it and goes on to its parent, so nobody waits inside
 * the tree, and all wait for the one note at its top.
 */
#ifndef AIOCOMM_SEGMENT_H
#define AIOCOMM_SEGMENT_H

#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

#define AIO_SEGMENT_MAX_RANKS 248
#define AIO_SEGMENT_FAN 8
#define AIO_SEGMENT_LEVELS 3
#define AIO_SEGMENT_TOP 255 /* stands for a rank, as the author of the top note */
/* The odd size keeps the notes of different ranks in different sets of the cache. */
#define AIO_SEGMENT_STAGE (((size_t)1 << 20) + 32768 + 128)
#define AIO_SEGMENT_PROFILE 128
#define AIO_DIGESTS_DIFFER 1u

/* Merging two keeps the larger `most`, and all `flags`. */
typedef struct {
    uint64_t digest;
    uint32_t most, flags;
} aio_summary;

/* A stage begins with its note, so that the first bytes of data share the note's cache line. */
typedef struct {
    _Atomic uint64_t step;
    aio_summary summary;
} aio_note;

typedef struct {
    _Alignas(128) _Atomic uint64_t arrivals;
    aio_summary summary;
} aio_node;

typedef struct {
    /* For each sleeping rank, one more than the author of the note that it waits for. */
    _Alignas(4096) _Atomic uint32_t sleeps_on[AIO_SEGMENT_MAX_RANKS];
    _Alignas(128) aio_note top;
    aio_node nodes[AIO_SEGMENT_LEVELS][AIO_SEGMENT_MAX_RANKS / AIO_SEGMENT_FAN];
    /* What a rank publishes for the rare reader, by the parity of the step. */
    char profiles[AIO_SEGMENT_MAX_RANKS][2][AIO_SEGMENT_PROFILE];
} aio_segment;

/* One rank's private view. */
typedef struct {
    aio_segment *shared;
    int rank, ranks;
    uint64_t step;       /* the latest that this rank has published */
    int awaited;         /* the author of the next note to read, or `ranks` once all are read */
    aio_summary summary; /* of the notes read so far */
} aio_steps;

static inline size_t aio_segment_size(int ranks) {
    return sizeof(aio_segment) + (size_t)ranks * 2 * AIO_SEGMENT_STAGE;
}

static inline char *aio_steps_stage(const aio_steps *steps, int rank, uint64_t step) {
    return (char *)(steps->shared + 1) + ((size_t)rank * 2 + (step & 1)) * AIO_SEGMENT_STAGE;
}

static inline char *aio_steps_profile(const aio_steps *steps, int rank, uint64_t step) {
    return steps->shared->profiles[rank][step & 1];
}

static inline aio_note *aio_steps_note(const aio_steps *steps, int author) {
    if (author == AIO_SEGMENT_TOP) return &steps->shared->top;
    return (aio_note *)aio_steps_stage(steps, author, steps->step);
}

static inline void aio_summary_merge(aio_summary *into, const aio_summary *other) {
    into->flags |= other->flags | (other->digest != into->digest ? AIO_DIGESTS_DIFFER : 0);
    if (other->most > into->most) into->most = other->most;
}

/* Returns whether this rank was the last of all. `steps->summary` then covers every rank. */
static int aio_steps_climb(aio_steps *steps) {
    int index = steps->rank, width = steps->ranks;
    for (int level = 0; width > 1; level++) {
        int first = index - index % AIO_SEGMENT_FAN;
        int count = width - first < AIO_SEGMENT_FAN ? width - first : AIO_SEGMENT_FAN;
        aio_node *node = &steps->shared->nodes[level][index / AIO_SEGMENT_FAN];
        if (atomic_fetch_add_explicit(&node->arrivals, 1, memory_order_acq_rel) + 1 !=
            steps->step * count)
            return 0;
        for (int child = first; child < first + count; child++)
            aio_summary_merge(&steps->summary, level ? &steps->shared->nodes[level - 1][child].summary
                                                     : &aio_steps_note(steps, child)->summary);
        node->summary = steps->summary;
        index /= AIO_SEGMENT_FAN;
        width = (width + AIO_SEGMENT_FAN - 1) / AIO_SEGMENT_FAN;
    }
    return 1;
}

/* Begin the next step. Returns the author of the note that others may be waiting for, or -1.
 * Follow it with aio_steps_take_sleeper for every rank. The fences pair as in ring.h. */
static inline int aio_steps_publish(aio_steps *steps, aio_summary own) {
    int author = steps->rank;
    steps->step++;
    steps->summary = own;
    steps->awaited = 0;
    if (steps->ranks > AIO_SEGMENT_FAN) {
        aio_steps_note(steps, author)->summary = own;
        author = steps->awaited = AIO_SEGMENT_TOP;
        if (!aio_steps_climb(steps)) return -1;
    }
    aio_note *note = aio_steps_note(steps, author);
    note->summary = steps->summary;
    atomic_store_explicit(&note->step, steps->step, memory_order_release);
    atomic_thread_fence(memory_order_seq_cst);
    return author;
}

/* Whether every rank has published this step. `steps->summary` then covers them all. */
static inline int aio_steps_passed(aio_steps *steps) {
    while (steps->awaited != steps->ranks) {
        const aio_note *note = aio_steps_note(steps, steps->awaited);
        if (atomic_load_explicit(&note->step, memory_order_acquire) != steps->step) return 0;
        aio_summary_merge(&steps->summary, &note->summary);
        steps->awaited = steps->awaited == AIO_SEGMENT_TOP ? steps->ranks : steps->awaited + 1;
    }
    return 1;
}

static inline int aio_steps_take_sleeper(aio_steps *steps, int sleeper, int author) {
    _Atomic uint32_t *flag = &steps->shared->sleeps_on[sleeper];
    uint32_t expected = (uint32_t)author + 1;
    return atomic_load_explicit(flag, memory_order_relaxed) == expected &&
           atomic_compare_exchange_strong(flag, &expected, 0);
}

/* After aio_steps_passed has said no. Returns whether this rank may sleep until it is woken. */
static inline int aio_steps_sleep(aio_steps *steps) {
    atomic_store_explicit(&steps->shared->sleeps_on[steps->rank], (uint32_t)steps->awaited + 1,
                          memory_order_relaxed);
    atomic_thread_fence(memory_order_seq_cst);
    return atomic_load_explicit(&aio_steps_note(steps, steps->awaited)->step,
                                memory_order_relaxed) != steps->step;
}

static inline void aio_steps_wake(aio_steps *steps) {
    _Atomic uint32_t *flag = &steps->shared->sleeps_on[steps->rank];
    if (atomic_load_explicit(flag, memory_order_relaxed))
        atomic_store_explicit(flag, 0, memory_order_relaxed);
}

#endif
