"""Starts the CUDA driver, then makes a context and a verified copy on each GPU."""

from __future__ import annotations

import os
from contextlib import contextmanager
from typing import Any, Iterator

from . import Skip, args, note, step
from .cuda import CAPABILITY_MAJOR, CAPABILITY_MINOR, COMPUTE_MODE, DMA_BUF_SUPPORTED, Cuda, CudaError
from .loaded import file_of

_COPY_SIZE = 1 << 20


class WrongData(Exception):
    """A copy differs from its original."""


@contextmanager
def _noting_code(name: str) -> Iterator[None]:
    try:
        yield
    except CudaError as error:
        note(**{f"{name} code": error.code})
        raise


def _start() -> Cuda:
    cuda = Cuda()
    path = file_of(cuda.library.cuInit)
    note(library=path, real_path=path and os.path.realpath(path))
    try:
        cuda.init()
    finally:
        _note_version(cuda)
    note(count=cuda.device_count())
    return cuda


def _note_version(cuda: Cuda) -> None:
    try:
        note(version=cuda.version())
    except (CudaError, AttributeError):  # a stub has none
        return


def _describe(cuda: Cuda, device: int) -> dict[str, Any]:
    return {
        "pci": cuda.pci(device),
        "uuid": cuda.uuid(device),
        "name": cuda.name(device),
        "capability": f"{cuda.attribute(device, CAPABILITY_MAJOR)}.{cuda.attribute(device, CAPABILITY_MINOR)}",
        "mode": cuda.attribute(device, COMPUTE_MODE),
        "dma_buf": cuda.attribute(device, DMA_BUF_SUPPORTED),
    }


def _verify_copy(cuda: Cuda) -> None:
    sent = os.urandom(_COPY_SIZE)
    first, second = cuda.allocate(_COPY_SIZE), cuda.allocate(_COPY_SIZE)
    cuda.upload(first, sent)
    cuda.copy(second, first, _COPY_SIZE)
    received = cuda.download(second, _COPY_SIZE)
    if received != sent:
        wrong = sum(one != other for one, other in zip(sent, received))
        raise WrongData(f"{wrong} of {_COPY_SIZE} bytes came back changed")


def _examine(cuda: Cuda, ordinal: int, name: str) -> None:
    device = cuda.device(ordinal)
    seen = _describe(cuda, device)
    note(**{name: seen})
    if seen["pci"] in args["full"]:
        raise Skip("other processes hold nearly all of its memory")
    cuda.open_context(device)
    try:
        _verify_copy(cuda)
        note(**{name: {**seen, "free": cuda.free_memory()}})
    finally:
        cuda.close_context(device)


def main() -> None:
    with step("start", args["start_limit"]) as start, _noting_code("start"):
        cuda = _start()
    for ordinal in range(cuda.device_count() if start.passed else 0):
        name = f"gpu {ordinal}"
        if name not in args["done"]:
            with step(name, args["gpu_limit"]), _noting_code(name):
                _examine(cuda, ordinal, name)
    note(finished=True)
