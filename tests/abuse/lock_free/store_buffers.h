/* Redefines C11's atomics as those of a processor whose stores linger in a buffer.
 *
 * A sleeper and its waker each store and then load. Without a fence between the two, both can load
 * the old value. ThreadSanitizer does not model that, and a real processor does it once in
 * millions of tries, and only with both threads running. Here it is common, even on one core.
 */
#include <stdatomic.h>
#include <stdint.h>
#include <unistd.h>

enum { BUFFERED_STORES = 8 };

static _Thread_local struct {
    void *place;
    uint64_t value;
    size_t size;
} buffered[BUFFERED_STORES];
static _Thread_local int buffered_count;
static _Thread_local unsigned luck = 1;

static void drain_stores(void) {
    for (int index = 0; index < buffered_count; index++)
        if (buffered[index].size == sizeof(uint32_t))
            __atomic_store_n((uint32_t *)buffered[index].place, buffered[index].value,
                             __ATOMIC_SEQ_CST);
        else
            __atomic_store_n((uint64_t *)buffered[index].place, buffered[index].value,
                             __ATOMIC_SEQ_CST);
    buffered_count = 0;
}

static void perhaps_pause(void) {
    if (rand_r(&luck) % 64 == 0) usleep(1);
}

static void before_sleeping(void) {
    perhaps_pause();
    drain_stores();
}

static void buffer_store(void *place, uint64_t value, size_t size, memory_order order) {
    perhaps_pause();
    if (buffered_count == BUFFERED_STORES) drain_stores();
    buffered[buffered_count].place = place;
    buffered[buffered_count].value = value;
    buffered[buffered_count++].size = size;
    if (order == memory_order_seq_cst) drain_stores();
}

static uint64_t load_past_buffer(const void *place, size_t size) {
    perhaps_pause();
    for (int index = buffered_count - 1; index >= 0; index--)
        if (buffered[index].place == place) return buffered[index].value;
    if (size == sizeof(uint32_t)) return __atomic_load_n((uint32_t *)place, __ATOMIC_SEQ_CST);
    return __atomic_load_n((uint64_t *)place, __ATOMIC_SEQ_CST);
}

#undef atomic_store_explicit
#undef atomic_load_explicit
#undef atomic_exchange_explicit
#undef atomic_fetch_add_explicit
#undef atomic_compare_exchange_strong
#undef atomic_thread_fence
#define atomic_store_explicit(place, value, order) \
    buffer_store((void *)(place), value, sizeof *(place), order)
#define atomic_load_explicit(place, order) load_past_buffer((void *)(place), sizeof *(place))
#define atomic_exchange_explicit(place, value, order) \
    (drain_stores(), __atomic_exchange_n(place, value, __ATOMIC_SEQ_CST))
#define atomic_fetch_add_explicit(place, value, order) \
    (drain_stores(), __atomic_fetch_add(place, value, __ATOMIC_SEQ_CST))
#define atomic_compare_exchange_strong(place, expected, value) \
    (drain_stores(),                                           \
     __atomic_compare_exchange_n(place, expected, value, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
#define atomic_thread_fence(order) ((order) == memory_order_seq_cst ? drain_stores() : (void)0)
