cpdef object from_tensor(tensor, lend=*)
