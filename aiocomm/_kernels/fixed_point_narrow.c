/* Most vector units cannot convert 64-bit integers, so each half goes through a double's bits. */
#include "fixed_point_narrow.h"

#include <math.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GLIBC__)
#define WIDEST_VECTORS __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define WIDEST_VECTORS
#endif

/* Adding this rounds a small number to an integer, and leaves that in the sum's low bits. */
static const double ROUNDER = 0x1.8p52;

static inline uint64_t bits_of(double value)
{
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline double from_bits(uint64_t bits)
{
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint64_t nearest_word(double value)
{
    double upper = value * 0x1p-32 + ROUNDER;
    double lower = value - (upper - ROUNDER) * 0x1p32 + ROUNDER;
    return (bits_of(upper) << 32) + bits_of(lower) - bits_of(ROUNDER);
}

static inline double value_of(uint64_t word)
{
    double upper = from_bits(bits_of(0x1p84) | ((word >> 32) ^ 0x80000000));
    double lower = from_bits(bits_of(0x1p52) | (word & 0xFFFFFFFF));
    return upper - (0x1p84 + 0x1p63 + 0x1p52) + lower;
}

#define CONVERSIONS(REAL)                                                                    \
    WIDEST_VECTORS bool aio_encode_##REAL(const REAL *values, size_t count, double scale,    \
                                          double bound, uint64_t *out)                       \
    {                                                                                        \
        /* Magnitudes are ordered as their bits are, and NaN comes after them all. */        \
        uint64_t margins = 0;                                                                \
        for (size_t index = 0; index < count; index++) {                                     \
            double scaled = values[index] * scale;                                           \
            margins |= bits_of(bound) - bits_of(fabs(scaled));                               \
            out[index] = nearest_word(scaled);                                               \
        }                                                                                    \
        return !(margins >> 63);                                                             \
    }                                                                                        \
                                                                                             \
    WIDEST_VECTORS void aio_decode_##REAL(const uint64_t *words, size_t count, double divisor, \
                                          REAL *out)                                         \
    {                                                                                        \
        for (size_t index = 0; index < count; index++)                                       \
            out[index] = (REAL)(value_of(words[index]) / divisor);                           \
    }

CONVERSIONS(float)
CONVERSIONS(double)
