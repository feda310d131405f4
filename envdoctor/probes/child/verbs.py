"""Uses each RDMA device as NCCL does when it starts: opens it, and registers memory with it."""

from __future__ import annotations

import ctypes
import errno
import os
from contextlib import suppress
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from . import args, note, step

LOCAL_WRITE = 1


def _call(library: ctypes.CDLL, name: str, *values: Any) -> c_void_p:
    """Call a function that answers with a pointer, or with null and an errno."""
    function = library[name]
    function.restype = c_void_p
    ctypes.set_errno(0)
    answer = function(*values)
    if not answer:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}")
    return c_void_p(answer)


def _listed(library: ctypes.CDLL) -> dict[str, c_void_p]:
    number = c_int()
    entries = ctypes.cast(_call(library, "ibv_get_device_list", ctypes.byref(number)), POINTER(c_void_p))
    library.ibv_get_device_name.restype = c_char_p
    devices = [c_void_p(entries[index]) for index in range(number.value)]
    return {library.ibv_get_device_name(device).decode(): device for device in devices}


def _takes_dma_buf(library: ctypes.CDLL, domain: c_void_p) -> bool:
    """NCCL's test: with no descriptor, a device that supports DMA-BUF complains of the descriptor."""
    if not hasattr(library, "ibv_reg_dmabuf_mr"):
        return False
    try:
        _call(library, "ibv_reg_dmabuf_mr", domain, c_uint64(0), c_size_t(0), c_uint64(0), -1, 0)
    except OSError as error:
        return error.errno not in (errno.EOPNOTSUPP, errno.EPROTONOSUPPORT)
    return True


def main() -> None:
    with step("start", args["limit"]) as started:
        library = ctypes.CDLL(args["path"], use_errno=True)
        for name in args["beside"]:
            with suppress(OSError):
                ctypes.CDLL(name)
        devices = _listed(library)
        note(listed=list(devices))
    if not started.passed:
        return
    page = ctypes.create_string_buffer(4096)
    for name in [name for name in args["devices"] if name in devices]:
        with step(name, args["limit"]):
            context = _call(library, "ibv_open_device", devices[name])
            domain = _call(library, "ibv_alloc_pd", context)
            note(**{f"dma_buf {name}": _takes_dma_buf(library, domain)})
            library.ibv_dereg_mr(_call(library, "ibv_reg_mr", domain, page, c_size_t(len(page)), LOCAL_WRITE))
            library.ibv_dealloc_pd(domain)
            library.ibv_close_device(context)
