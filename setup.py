"""Builds the engine and its kernels. Everything else about the package is in pyproject.toml."""

import os
import shlex
import sys
from glob import glob
from pathlib import Path

import numpy
from setuptools import Extension, setup

sys.path.append(os.getcwd())  # A build frontend leaves this folder off the path.
from setup_docstrings import cythonize_with_docstrings

# Square roots may be vectorized, and results do not depend on whether the CPU can fuse operations.
ARITHMETIC = ["-fno-math-errno", "-ffp-contract=off"]
LINKAGE = ["-fvisibility=hidden", "-fno-plt"]
# Cython clears each object that it takes from a free list. GCC would do that with `rep stos`, which
# takes several times as long as the C library does for so few bytes.
CLEARING = ["-fno-builtin-memset"]
OPTIMISED = ["-O3", "-g0", "-std=gnu11", *LINKAGE, *ARITHMETIC, *CLEARING]
# For instrumented builds. CFLAGS would not do: they come first, so the flags here override them.
LAST = shlex.split(os.environ.get("ENGINE_CFLAGS", ""))
DIRECTIVES = {"language_level": 3, "cdivision": True, "auto_pickle": False, "binding": True}


def extension(path: str, *patterns: str) -> Extension:
    """The module in `path`, with the C sources and headers that `patterns` match."""
    files = sorted(file for pattern in patterns for file in glob(pattern, recursive=True))
    return Extension(
        path.removesuffix(".pyx").replace("/", "."),
        sources=[path, *(file for file in files if file.endswith(".c"))],
        depends=files,
        include_dirs=[".", os.path.dirname(path), numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION")],
        extra_compile_args=[*OPTIMISED, *LAST],
    )


def repair_tracebacks(generated: Path) -> None:
    """Make tracebacks name the right `.pxi` file and function.

    Cython caches a traceback's entries by line number alone, so the first file to raise at a line
    would be blamed for every other. The address of the file's name tells them apart.
    """
    key = b"c_line ? -c_line : py_line"
    with_file = b"c_line ? -c_line : (int)((size_t)filename & 0x7FFFF) << 12 | py_line"
    if key in (code := generated.read_bytes()):
        generated.write_bytes(code.replace(key, with_file))


engine = extension("aiocomm/_fast.pyx", "aiocomm/_engine/**/*.[ch]", "aiocomm/_system/**/*.[ch]")
kernels = [
    extension(path, path.replace(".pyx", "_*.[ch]"))
    for path in sorted(glob("aiocomm/_kernels/*.pyx"))
]

modules = cythonize_with_docstrings(
    [engine, *kernels], build_dir="build/cython", compiler_directives=DIRECTIVES
)
repair_tracebacks(Path("build/cython/aiocomm/_fast.c"))

setup(ext_modules=modules, options={"build_ext": {"parallel": os.cpu_count()}})
