"""Asks each of torch's libraries for its version. Where two copies are mapped, it asks the one that torch calls."""

from __future__ import annotations

import ctypes
import os
from typing import Any, Callable

from . import note
from .loaded import file_of, mapped_libraries


def _mapped(stem: str) -> list[str]:
    return [path for path in mapped_libraries() if os.path.basename(path).startswith((stem + ".so", stem + "-"))]


def _bound(symbol: str, stem: str) -> Any:
    """As the loader binds: the global scope, where LD_PRELOAD is, then what torch links, then what it opened."""
    for path in (None, *_mapped("libtorch_cuda"), *_mapped(stem)):
        function = getattr(ctypes.CDLL(path, os.RTLD_NOLOAD), symbol, None)
        if function:
            return function
    return None


def _written(function: Any, how_many: int, *first: int) -> list[int]:
    """The numbers that a function writes through its last parameters, or none if it fails."""
    numbers = [ctypes.c_int() for _ in range(how_many)]
    return [] if function(*first, *map(ctypes.byref, numbers)) else [number.value for number in numbers]


#: For each component, the library, the function and how to call it. One number is a code; more are a version's parts.
_QUESTIONS: dict[str, tuple[str, str, Callable[[Any], list[int]]]] = {
    "cuda": ("libcudart", "cudaRuntimeGetVersion", lambda ask: _written(ask, 1)),
    "nccl": ("libnccl", "ncclGetVersion", lambda ask: _written(ask, 1)),
    "cublas": ("libcublas", "cublasGetProperty", lambda ask: [n for part in range(3) for n in _written(ask, 1, part)]),
    "nvrtc": ("libnvrtc", "nvrtcVersion", lambda ask: _written(ask, 2)),
    "nvjitlink": ("libnvJitLink", "nvJitLinkVersion", lambda ask: _written(ask, 2)),
    "cudnn": ("libcudnn", "cudnnGetVersion", lambda ask: [ask()]),
}


def note_versions() -> None:
    for component, (stem, symbol, ask) in _QUESTIONS.items():
        function = _bound(symbol, stem)
        if function:
            numbers, path = ask(function), file_of(function)
            if component == "cudnn" and "libcudnn_graph" not in (path or ""):
                path = next(iter(_mapped("libcudnn_graph")), path)  # since 9, the front library only forwards
            note(**{f"library {component}": {"numbers": numbers, "path": path}})
