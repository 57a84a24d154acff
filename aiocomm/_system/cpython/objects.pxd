# Shortcuts that rely on how CPython lays out and counts its objects.

from cpython.list cimport PyList_SET_ITEM
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_SET_ITEM


cdef extern from "Python.h":
    """
    static inline PyObject *aio_allocate(PyObject *type, Py_ssize_t size) {
        return ((PyTypeObject *)type)->tp_alloc((PyTypeObject *)type, size);
    }

    static inline const char *aio_ascii_of(PyObject *text, Py_ssize_t *size) {
        if (!PyUnicode_IS_COMPACT_ASCII(text)) return NULL;
        *size = PyUnicode_GET_LENGTH(text);
        return (const char *)PyUnicode_DATA(text);
    }
    """
    # The characters of a str where they lie, or NULL unless it is stored as plain ASCII.
    const char* ascii_of "aio_ascii_of"(object text, Py_ssize_t* size)
    object aio_allocate(object kind, Py_ssize_t size)
    Py_ssize_t Py_REFCNT(PyObject* value)
    Py_ssize_t deque_length "Py_SIZE"(PyObject* deque)
    Py_ssize_t PyDict_GET_SIZE(dict mapping)


cdef inline bint is_unheld(PyObject* spare) noexcept:
    """Whether `spare` is an object, and the caller's field is the only reference to it."""
    return spare != <PyObject*>None and Py_REFCNT(spare) == 1


cdef inline void fill_new_sequence(sequence, Py_ssize_t index, item) noexcept:
    """Set an item of a list or tuple that was made with empty places."""
    Py_INCREF(item)
    if type(sequence) is list:
        PyList_SET_ITEM(sequence, index, item)
    else:
        PyTuple_SET_ITEM(sequence, index, item)


cdef inline object new_record(kind, first, second, third):
    """An instance of a named tuple of three, without the cost of its Python constructor."""
    record = aio_allocate(kind, 3)
    Py_INCREF(first)
    PyTuple_SET_ITEM(record, 0, first)
    Py_INCREF(second)
    PyTuple_SET_ITEM(record, 1, second)
    Py_INCREF(third)
    PyTuple_SET_ITEM(record, 2, third)
    return record
