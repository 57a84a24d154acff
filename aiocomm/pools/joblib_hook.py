"""Registers the backend with joblib, whichever of the two packages a program imports first.

joblib has no entry points, and importing it here would double the time that `import aiocomm` takes.
"""

from __future__ import annotations

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def register_with_joblib() -> None:
    if "joblib" in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _Finder())


def _register() -> None:
    from joblib.parallel import register_parallel_backend

    register_parallel_backend("aiocomm", _make_backend)


def _make_backend(**keywords: Any) -> Any:
    from aiocomm.pools.joblib_backend import Backend

    return Backend(**keywords)


class _Finder:
    """Leaves finding joblib to the other finders, and only follows its loading."""

    _is_searching = False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != "joblib" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.origin is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _register()
