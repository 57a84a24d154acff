/* Three threads go through the steps of the engine's board, and read what the others staged. */
#include "threads.h"

#include "board.h"

enum { RANKS = 3, STEPS = 10000, LONGEST = 32 };

static aio_board *board;

static uint64_t word_of(int rank, uint64_t step, uint64_t index) {
    return (step * RANKS + rank) * LONGEST + index;
}

static void publish(int rank, uint64_t step, uint64_t length) {
    uint64_t *stage = (uint64_t *)aio_board_stage(board, rank, step);
    for (uint64_t index = 0; index < length; index++) stage[index] = word_of(rank, step, index);
    aio_board_slot_of(board, rank, step)->length = length;
    aio_board_publish(board, rank, step);
    for (int sleeper = 0; sleeper < RANKS; sleeper++)
        if (aio_board_take_sleeper(board, sleeper, rank)) ring_bell(sleeper);
}

static void wait_for(int rank, int other, uint64_t step, int spins) {
    while (!aio_board_arrived(board, other, step)) {
        if (spins-- > 0) continue;
        if (aio_board_sleep(board, rank, other, step)) wait_for_bell(rank);
        aio_board_wake(board, rank);
    }
}

static void check_stage(int other, uint64_t step) {
    const uint64_t *stage = (uint64_t *)aio_board_stage(board, other, step);
    for (uint64_t index = 0; index < aio_board_slot_of(board, other, step)->length; index++)
        if (stage[index] != word_of(other, step, index)) fail("wrong stage");
}

static void go_through_steps(int rank) {
    uint64_t dice = rank;
    for (uint64_t step = 1; step <= STEPS; step++) {
        publish(rank, step, 1 + roll(&dice, LONGEST));
        for (int other = 0; other < RANKS; other++) wait_for(rank, other, step, roll(&dice, 3) * 5);
        for (int other = 0; other < RANKS; other++) check_stage(other, step);
    }
}

int main(void) {
    board = memset(aligned_alloc(4096, aio_board_size(RANKS)), 0, aio_board_size(RANKS));
    run_threads(RANKS, go_through_steps);
    return 0;
}
