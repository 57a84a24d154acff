# Other libraries' tensors as arrays.


cpdef object from_tensor(tensor):
    """View a DLPack tensor in host memory as an array."""
    cdef bint is_torch = is_torch_tensor(tensor)
    if not (is_torch and tensor.is_cpu) and is_on_device(tensor):
        raise DeviceArrayError.about(tensor)
    try:
        return view_torch_tensor(tensor) if is_torch else view_dlpack_tensor(tensor)
    except NotSupportedError:
        raise
    except (BufferError, RuntimeError, ValueError) as error:
        raise unviewable(tensor, error) from None


cdef object view_dlpack_tensor(tensor):
    cdef cnp.ndarray array = np.from_dlpack(tensor)
    # Before 2.2.5, NumPy makes every such array read-only.
    if not cnp.PyArray_ISWRITEABLE(array) and is_exported_writable(tensor):
        cnp.PyArray_ENABLEFLAGS(array, cnp.NPY_ARRAY_WRITEABLE)
    return array
