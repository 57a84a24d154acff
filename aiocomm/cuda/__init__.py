"""Arrays in GPU memory, through CuPy. Loaded at the first such array; see docs/how-to/gpu.md."""

from aiocomm.errors import NotSupportedError

try:
    import cupy  # noqa: F401
except ImportError as error:
    raise NotSupportedError(
        "this array is in device memory, which needs CuPy; install aiocomm[cuda] for CUDA 12 or "
        "aiocomm[cuda13], or copy the array to the host first"
    ) from error
