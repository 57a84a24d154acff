/* Lets `await request` return a value without building a StopIteration, which Cython has no
 * syntax for and which costs as much as sending a small message. */
#ifndef AIOCOMM_AWAITING_H
#define AIOCOMM_AWAITING_H

#include <Python.h>

/* Returns a new reference: the result if it sets *finished, else what to yield. */
typedef PyObject *(*aio_step_fn)(PyObject *awaitable, int has_one_holder, int *finished);
static aio_step_fn aio_step;

static PySendResult aio_send(PyObject *self, PyObject *ignored, PyObject **result) {
    int finished = 0;
    (void)ignored;
    *result = aio_step(self, Py_REFCNT(self) == 1, &finished);
    return !*result ? PYGEN_ERROR : finished ? PYGEN_RETURN : PYGEN_NEXT;
}

static PyObject *aio_next(PyObject *self) {
    PyObject *result;
    if (aio_send(self, NULL, &result) != PYGEN_RETURN) return result;
    if (result != Py_None) {
        /* Built here, or a tuple would be taken for the exception's arguments. */
        PyObject *stop = PyObject_CallOneArg(PyExc_StopIteration, result);
        if (stop) PyErr_SetObject(PyExc_StopIteration, stop);
        Py_XDECREF(stop);
    }
    Py_DECREF(result);
    return NULL;
}

static void aio_install_await(PyTypeObject *type, aio_step_fn step) {
    aio_step = step;
    type->tp_as_async->am_send = aio_send;
    type->tp_iternext = aio_next;
}

static inline int aio_is_awaitable(PyObject *value) {
    return Py_TYPE(value)->tp_as_async && Py_TYPE(value)->tp_as_async->am_await;
}

static inline int aio_is_async_iterable(PyObject *value) {
    return Py_TYPE(value)->tp_as_async && Py_TYPE(value)->tp_as_async->am_aiter;
}

/* Whether `callback` is the one with which asyncio's compiled task resumes. It asks its argument
 * for the result and nothing else, and does so much faster if that is a plain asyncio future. */
static inline int aio_is_task_wakeup(PyObject *callback, PyObject *task_type) {
    if (!PyCFunction_CheckExact(callback)) return 0;
    PyObject *owner = PyCFunction_GET_SELF(callback);
    return owner && PyObject_TypeCheck(owner, (PyTypeObject *)task_type);
}

#endif
