/* Optimizer steps that read and write each element once. */
#ifndef AIO_OPTIMIZER_H
#define AIO_OPTIMIZER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* optimizer.pyx names these. */
enum aio_rule { AIO_RULE_SGD, AIO_RULE_ADAGRAD, AIO_RULE_ADADELTA, AIO_RULE_ADAM };
enum aio_parameter_type {
    AIO_PARAMETER_FLOAT32, AIO_PARAMETER_FLOAT64,
    AIO_PARAMETER_INT32, AIO_PARAMETER_UINT32, AIO_PARAMETER_INT64, AIO_PARAMETER_UINT64
};

/* The gradient and the state are float for a float32 parameter, and double for any other. */
typedef struct {
    enum aio_rule rule;
    double lr;
    double weight_decay;  /* added to the gradient, times the value */
    double shrink;        /* taken from the value, times the value: decoupled weight decay */
    double decay[2];      /* of the running averages: momentum, rho or the betas */
    double gain;          /* of the gradient in SGD's momentum */
    double correction;    /* of Adam's second moment, after its square root */
    double eps;
    bool maximize, nesterov;
    void *values;
    void *state[3];       /* NULL where there is none: plain SGD, or Adam without amsgrad */
} aio_optimizer;

#pragma GCC visibility push(hidden)

/* Steps `count` rows of `width` elements: those listed in `rows`, or the first if that is NULL.
 * Integers round to the nearest, ties to even, and stop at their type's limits. */
void aio_optimizer_step(const aio_optimizer *step, enum aio_parameter_type type, const void *gradient,
                        const int64_t *rows, size_t count, size_t width);

void aio_take_rows(char *out, const char *table, const int64_t *rows, size_t count, size_t row_size);

bool aio_all_finite_float(const void *values, size_t count);
bool aio_all_finite_double(const void *values, size_t count);

#pragma GCC visibility pop

#endif
