/* Conversions between floating-point numbers and 64-bit integers, at the speed of memory. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Round each value times `scale`. Returns whether all were within `bound`, at most 2**62. */
bool aio_encode_float(const float *values, size_t count, double scale, double bound, uint64_t *out);
bool aio_encode_double(const double *values, size_t count, double scale, double bound,
                       uint64_t *out);

/* Store each word, read as a signed integer, over `divisor`. */
void aio_decode_float(const uint64_t *words, size_t count, double divisor, float *out);
void aio_decode_double(const uint64_t *words, size_t count, double divisor, double *out);
