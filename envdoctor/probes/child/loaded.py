"""What the dynamic loader really did in this process."""

from __future__ import annotations

import ctypes
import os
import re
from typing import Any


def file_of(function: Any) -> str | None:
    """The library that defines a ctypes function, by the path at which the loader found it."""
    info = (ctypes.c_char_p * 4)()  # Dl_info, which begins with the file's name
    if not ctypes.CDLL("libdl.so.2").dladdr(function, info):
        return None
    path = os.fsdecode(info[0] or b"")
    tidy = os.path.abspath(path)
    return tidy if os.path.realpath(tidy) == os.path.realpath(path) else os.path.realpath(path)


def mapped_libraries() -> list[str]:
    """The real paths of the shared libraries that are mapped."""
    with open("/proc/self/maps", errors="replace") as maps:
        return sorted(set(re.findall(r" (/.*\.so(?:\.[\w.]+)?)$", maps.read(), re.MULTILINE)))
