"""Builds the engine. Everything else about the package is in pyproject.toml."""

import os
import shlex
from glob import glob

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

# Square roots may be vectorized, and results do not depend on whether the CPU can fuse operations.
ARITHMETIC = ["-fno-math-errno", "-ffp-contract=off"]
LINKAGE = ["-fvisibility=hidden", "-fno-plt"]
# For instrumented builds. CFLAGS would not do: they come first, so the flags here override them.
LAST = shlex.split(os.environ.get("ENGINE_CFLAGS", ""))

engine = Extension(
    "aiocomm._fast",
    sources=["aiocomm/_fast.pyx", *sorted(glob("aiocomm/_native/*.c"))],
    depends=sorted(glob("aiocomm/_native/*.h")),
    include_dirs=["aiocomm/_native", numpy.get_include()],
    define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION")],
    extra_compile_args=["-O3", "-g0", "-std=gnu11", *LINKAGE, *ARITHMETIC, *LAST],
)

setup(ext_modules=cythonize([engine], build_dir="build/cython"))
