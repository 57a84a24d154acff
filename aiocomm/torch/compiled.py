"""Builds `backend.cpp` against the torch that is installed, once, and loads it.

It cannot come in a wheel, since it fits only one build of torch. torch's own `cpp_extension` needs
ninja, and waits for ever for a lock that a killed build has left behind.
"""

from __future__ import annotations

import fcntl
import functools
import hashlib
import importlib.util
import logging
import os
import shlex
import subprocess
import sysconfig
from pathlib import Path
from types import ModuleType

import torch

log = logging.getLogger("aiocomm.torch")

_NAME = "aiocomm_c10d"
_SOURCE = Path(__file__).with_name("backend.cpp")


@functools.cache
def load() -> ModuleType | None:
    """Return None, after a warning, if it cannot be built here."""
    try:
        spec = importlib.util.spec_from_file_location(_NAME, _build())
        assert spec is not None and spec.loader is not None
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except (OSError, ImportError, subprocess.CalledProcessError) as error:
        reason = str(getattr(error, "stderr", None) or error)[-2000:]
        log.warning(
            "the C++ part of the torch backend could not be built, so some of torch's features "
            "will not work; it needs g++ 10 or later, Python's headers and a writable %s: %s",
            _cache_folder(),
            reason,
        )
        return None
    return module


def _cache_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("TORCH_EXTENSIONS_DIR") or cache, "aiocomm").absolute()


def _build() -> Path:
    folder = _cache_folder()
    code = _SOURCE.read_bytes() + _SOURCE.with_name("lease.hpp").read_bytes()
    digest = hashlib.sha256(code + torch.version.git_version.encode()).hexdigest()
    suffix = sysconfig.get_config_var("EXT_SUFFIX")
    library = folder / f"c10d-{torch.__version__}-{digest[:16]}{suffix}"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # One rank builds it, and the others wait.
            if not library.exists():
                log.info("compiling %s, which takes half a minute", library)
                # Hosts that share the folder may not share its locks.
                partial = library.with_suffix(f".{os.uname().nodename}.{os.getpid()}")
                subprocess.run(_command(partial), check=True, capture_output=True, text=True)
                partial.replace(library)
    return library


def _command(output: Path) -> list[str]:
    root = Path(torch.__file__).parent
    headers = (
        root / "include",
        root / "include/torch/csrc/api/include",
        sysconfig.get_path("include"),
    )
    return [
        *shlex.split(os.environ.get("CXX") or "c++"),
        *("-std=c++20", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-w"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-isystem{folder}" for folder in headers),
        *(str(_SOURCE), "-o", str(output)),
        *(f"-L{root / 'lib'}", "-ltorch_python", "-ltorch_cpu", "-lc10"),
    ]
