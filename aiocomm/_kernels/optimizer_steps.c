/* Compiles the optimizers' rules for each parameter type, and walks the rows of a sparse step. */
#include "optimizer_steps.h"

#include <math.h>
#include <string.h>

/* Every width gives the same bits, because setup.py forbids fusing a multiply with an add. */
#if defined(__x86_64__) && defined(__GLIBC__)
#define WIDEST_VECTORS __attribute__((target_clones("avx2", "default")))
/* Steps wait for memory. Only the search for NaN gains from AVX-512. */
#define WIDEST_SEARCH __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define WIDEST_VECTORS
#define WIDEST_SEARCH
#endif

enum { CACHE_LINE = 64, LINES_AHEAD = 32, LEAST_ROWS_AHEAD = 8, MOST_PREFETCHED = 512 };

/* In integers, because a double cannot hold every 64-bit value. */
static inline __int128 moved_integer(__int128 value, double change, __int128 least, __int128 most)
{
    if (isnan(change))
        return value;
    if (fabs(change) >= 0x1p64)
        return change < 0 ? least : most;
    double whole = floor(change), fraction = change - whole;
    value += (__int128)whole;
    value += fraction > 0.5 || (fraction == 0.5 && (value & 1));
    return value < least ? least : value > most ? most : value;
}

#define REAL float
#define SQRT sqrtf

#define NAME step_float32
#define VALUE float
#define MOVED(value, change) ((value) + (change))
#include "optimizer_rules.h"

#undef REAL
#undef SQRT
#define REAL double
#define SQRT sqrt

#define NAME step_float64
#define VALUE double
#define MOVED(value, change) ((value) + (change))
#include "optimizer_rules.h"

#define NAME step_int32
#define VALUE int32_t
#define MOVED(value, change) moved_integer(value, change, INT32_MIN, INT32_MAX)
#include "optimizer_rules.h"

#define NAME step_uint32
#define VALUE uint32_t
#define MOVED(value, change) moved_integer(value, change, 0, UINT32_MAX)
#include "optimizer_rules.h"

#define NAME step_int64
#define VALUE int64_t
#define MOVED(value, change) moved_integer(value, change, INT64_MIN, INT64_MAX)
#include "optimizer_rules.h"

#define NAME step_uint64
#define VALUE uint64_t
#define MOVED(value, change) moved_integer(value, change, 0, UINT64_MAX)
#include "optimizer_rules.h"

static const struct {
    void (*step)(const aio_optimizer *step, const void *gradient, size_t start, size_t n);
    size_t value_size, real_size;
} kernels[] = {
    [AIO_PARAMETER_FLOAT32] = {step_float32, 4, 4}, [AIO_PARAMETER_FLOAT64] = {step_float64, 8, 8},
    [AIO_PARAMETER_INT32] = {step_int32, 4, 8},     [AIO_PARAMETER_UINT32] = {step_uint32, 4, 8},
    [AIO_PARAMETER_INT64] = {step_int64, 8, 8},     [AIO_PARAMETER_UINT64] = {step_uint64, 8, 8},
};

static inline void prefetch_row(const char *table, size_t row, size_t row_size)
{
    uintptr_t start = (uintptr_t)table + row * row_size;
    uintptr_t end = start + (row_size < MOST_PREFETCHED ? row_size : MOST_PREFETCHED);
    for (uintptr_t line = start & -CACHE_LINE; line < end; line += CACHE_LINE)
        __builtin_prefetch((const void *)line, 1);
}

/* In a large table every row is a cache miss, which the CPU cannot foresee. */
static inline size_t rows_ahead(size_t row_size)
{
    size_t rows = row_size <= CACHE_LINE ? LINES_AHEAD : LINES_AHEAD * CACHE_LINE / row_size;
    return rows < LEAST_ROWS_AHEAD ? LEAST_ROWS_AHEAD : rows;
}

void aio_take_rows(char *out, const char *table, const int64_t *rows, size_t count, size_t row_size)
{
    size_t ahead = rows_ahead(row_size);
    for (size_t i = 0; i < count; i++) {
        if (i + ahead < count)
            prefetch_row(table, rows[i + ahead], row_size);
        if (row_size == 4) /* A call would take longer than this copy. */
            memcpy(out + i * 4, table + rows[i] * 4, 4);
        else
            memcpy(out + i * row_size, table + rows[i] * row_size, row_size);
    }
}

void aio_optimizer_step(const aio_optimizer *step, enum aio_parameter_type type, const void *gradient,
                        const int64_t *rows, size_t count, size_t width)
{
    if (rows == NULL) {
        kernels[type].step(step, gradient, 0, count * width);
        return;
    }
    size_t real_row = width * kernels[type].real_size, ahead = rows_ahead(real_row);
    for (size_t i = 0; i < count; i++) {
        if (i + ahead < count) {
            prefetch_row(step->values, rows[i + ahead], width * kernels[type].value_size);
            for (int slot = 0; slot < 3 && step->state[slot]; slot++)
                prefetch_row(step->state[slot], rows[i + ahead], real_row);
        }
        kernels[type].step(step, (const char *)gradient + i * real_row, rows[i] * width, width);
    }
}

/* Adding one to an exponent of all ones, which NaN and infinity have, carries into the top bit. */
#define DEFINE_ALL_FINITE(name, Bits, EXPONENT, ONE)                        \
    WIDEST_SEARCH static bool name(const char *values, size_t count)        \
    {                                                                       \
        Bits carries = 0, bits;                                             \
        _Pragma("GCC unroll 4") for (size_t i = 0; i < count; i++)          \
        {                                                                   \
            memcpy(&bits, values + i * sizeof bits, sizeof bits);           \
            carries |= (bits & EXPONENT) + ONE;                             \
        }                                                                   \
        return !(carries >> (8 * sizeof bits - 1));                         \
    }                                                                       \
    bool aio_##name(const void *values, size_t count)                       \
    {                                                                       \
        return name(values, count);                                         \
    }

DEFINE_ALL_FINITE(all_finite_float, uint32_t, 0x7F800000u, 0x00800000u)
DEFINE_ALL_FINITE(all_finite_double, uint64_t, 0x7FF0000000000000u, 0x0010000000000000u)
