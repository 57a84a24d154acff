/* Threads go through the steps of the engine's segment, and read what the others staged. */
#include "threads.h"

#include <sys/mman.h>

#include "segment.h"

enum { LONGEST = 32 };

static aio_segment *segment;
static int ranks;
static uint64_t last_step;

static uint64_t word_of(int rank, uint64_t step, uint64_t index) {
    return (step * ranks + rank) * LONGEST + index;
}

static uint64_t *words_in(const aio_steps *steps, int rank, uint64_t step) {
    return (uint64_t *)(aio_steps_stage(steps, rank, step) + sizeof(aio_note));
}

/* In each step another rank has something to say, and now and then its digest differs. */
static aio_summary summary_of(int rank, uint64_t step) {
    if (rank != (int)(step % ranks)) return (aio_summary){step, 0, 0};
    return (aio_summary){step + (step % 5 == 0), step, step << 1};
}

static void publish(aio_steps *steps, uint64_t length) {
    uint64_t step = steps->step + 1, *words = words_in(steps, steps->rank, step);
    words[0] = length;
    for (uint64_t index = 1; index < length; index++)
        words[index] = word_of(steps->rank, step, index);
    int author = aio_steps_publish(steps, summary_of(steps->rank, step));
    for (int sleeper = 0; author >= 0 && sleeper < ranks; sleeper++)
        if (aio_steps_take_sleeper(steps, sleeper, author)) ring_bell(sleeper);
}

static void wait_for_all(aio_steps *steps, int spins) {
    while (!aio_steps_passed(steps)) {
        if (spins-- > 0) continue;
        if (aio_steps_sleep(steps)) wait_for_bell(steps->rank);
        aio_steps_wake(steps);
    }
}

static void check_step(const aio_steps *steps) {
    uint64_t step = steps->step;
    if (steps->summary.most != step || steps->summary.flags != (step << 1 | (step % 5 == 0)))
        fail("wrong summary");
    for (int other = 0; other < ranks; other++) {
        const uint64_t *words = words_in(steps, other, step);
        for (uint64_t index = 1; index < words[0]; index++)
            if (words[index] != word_of(other, step, index)) fail("wrong stage");
    }
}

static void go_through_steps(int rank) {
    aio_steps steps = {.shared = segment, .rank = rank, .ranks = ranks};
    uint64_t dice = rank;
    while (steps.step < last_step) {
        publish(&steps, 2 + roll(&dice, LONGEST - 1));
        wait_for_all(&steps, roll(&dice, 3) * 5);
        check_step(&steps);
    }
}

static void run_ranks(int count, uint64_t steps) {
    ranks = count;
    last_step = steps;
    segment = mmap(NULL, aio_segment_size(count), PROT_READ | PROT_WRITE,
                   MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (segment == MAP_FAILED) fail("no memory");
    run_threads(count, go_through_steps);
}

int main(void) {
    run_ranks(3, 10000);
    /* Trees of two and of three levels, each with a node that is not full. */
    run_ranks(AIO_SEGMENT_FAN + 2, 1000);
    run_ranks(AIO_SEGMENT_FAN * AIO_SEGMENT_FAN + 2, 100);
    return 0;
}
