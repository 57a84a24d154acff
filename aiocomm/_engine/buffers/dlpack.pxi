# Other libraries' tensors as arrays.


cpdef object from_tensor(tensor, lend=None):
    """View a DLPack tensor in host memory as an array.

    `lend` is the torch backend's quicker way to a torch tensor's memory, and may give None.
    """
    lent = None if lend is None else lend(tensor)
    cdef bint is_torch = lent is not None or is_torch_tensor(tensor)
    if lent is None and not (is_torch and tensor.is_cpu) and is_on_device(tensor):
        raise DeviceArrayError.about(tensor)
    try:
        if lent is not None:
            return view_lease(tensor, lent)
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
