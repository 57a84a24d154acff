"""Reads the flags of a DLPack capsule, which neither NumPy nor CuPy passes on in every release."""

from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport uint32_t, uint64_t


cdef enum:
    READ_ONLY = 1
    IS_COPIED = 2

cdef struct VersionedTensor:  # the start of DLPack's DLManagedTensorVersioned
    uint32_t major, minor
    void* context
    void* deleter
    uint64_t flags


def is_exported_writable(tensor, bint by_default=False, **keywords):
    try:
        capsule = tensor.__dlpack__(max_version=(1, 0), **keywords)
    except TypeError:  # it speaks an older DLPack, which cannot say
        return by_default
    if not PyCapsule_IsValid(capsule, b"dltensor_versioned"):
        return by_default
    cdef void* exported = PyCapsule_GetPointer(capsule, b"dltensor_versioned")
    return not (<VersionedTensor*>exported).flags & (READ_ONLY | IS_COPIED)
