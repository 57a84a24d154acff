/* Counts the engine's branches for the fuzzer. GCC has only this kind of coverage, a call in each
 * basic block, and libFuzzer takes only arrays of counters. */
#include <stdint.h>

unsigned char aio_edges[1 << 16];

__attribute__((visibility("hidden"))) void __sanitizer_cov_trace_pc(void) {
    uintptr_t place = (uintptr_t)__builtin_return_address(0) - (uintptr_t)aio_edges;
    aio_edges[place * 0x9E3779B97F4A7C15u >> 48]++;
}
