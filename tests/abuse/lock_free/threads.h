/* Threads with doorbells. A lost wake-up is reported as soon as all of them sleep.
 *
 * The bells use relaxed atomics and bare system calls, so they order nothing in ThreadSanitizer's
 * eyes, and only the code under test does.
 */
#include <linux/futex.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifdef STORE_BUFFERS
#include "store_buffers.h"
#else
static void before_sleeping(void) {}
#endif

enum { MOST_THREADS = 66 };
enum { SILENT, RUNG, AWAITED };

static int bells[MOST_THREADS], awake;
static void (*thread_body)(int);

static void fail(const char *what) {
    fprintf(stderr, "%s\n", what);
    _exit(1);
}

static uint32_t roll(uint64_t *dice, uint32_t sides) {
    *dice = *dice * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(*dice >> 33) % sides;
}

static int count_awake(int change) { return __atomic_add_fetch(&awake, change, __ATOMIC_RELAXED); }

static void ring_bell(int thread) {
    count_awake(1);
    if (__atomic_exchange_n(&bells[thread], RUNG, __ATOMIC_RELAXED) == AWAITED)
        syscall(SYS_futex, &bells[thread], FUTEX_WAKE, 1, NULL);
    else
        count_awake(-1);
}

static void stop_being_awake(void) {
    if (count_awake(-1)) return;
    for (int thread = 0; thread < MOST_THREADS; thread++)
        if (__atomic_load_n(&bells[thread], __ATOMIC_RELAXED) == AWAITED) fail("lost wake-up");
}

static void wait_for_bell(int thread) {
    int silent = SILENT;
    before_sleeping();
    if (__atomic_compare_exchange_n(&bells[thread], &silent, AWAITED, 0, __ATOMIC_RELAXED,
                                    __ATOMIC_RELAXED)) {
        stop_being_awake();
        while (__atomic_load_n(&bells[thread], __ATOMIC_RELAXED) == AWAITED)
            syscall(SYS_futex, &bells[thread], FUTEX_WAIT, AWAITED, NULL);
    }
    __atomic_store_n(&bells[thread], SILENT, __ATOMIC_RELAXED);
}

static void *run_thread(void *number) {
    thread_body((int)(intptr_t)number);
    before_sleeping();
    stop_being_awake();
    return NULL;
}

static void run_threads(int count, void (*body)(int)) {
    pthread_t threads[MOST_THREADS];
    awake = count;
    thread_body = body;
    for (intptr_t number = 0; number < count; number++)
        if (pthread_create(&threads[number], NULL, run_thread, (void *)number)) fail("no thread");
    for (int number = 0; number < count; number++) pthread_join(threads[number], NULL);
}
