"""NCCL through ctypes: one rank of a communicator, whose allreduces are checked and timed. Numbers are nccl.h's."""

from __future__ import annotations

import ctypes
import time
from array import array
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any, Iterable, Iterator

from .cuda import Cuda, CudaError

_FLOAT, _SUM, _FLOAT_SIZE = 7, 0, 4
_IN_PROGRESS = 7  # ncclResult_t
_NOT_READY = 600  # CUresult
#: The values repeat after this many. It is a prime, so that a chunk in the wrong place shows.
_PERIOD = 251
#: Periods that are copied to or from the GPU at a time.
_PERIODS_A_BLOCK = 4096


class NcclError(Exception):
    """A call returned something other than ncclSuccess."""


class WrongValues(Exception):
    """NCCL reported success, and the result is wrong."""


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


class Nccl:
    """The library at `path`. Making one raises OSError if it does not load."""

    def __init__(self, path: str) -> None:
        self.library = ctypes.CDLL(path)
        self.library.ncclGetErrorString.restype = c_char_p

    def call(self, function: str, *arguments: Any) -> None:
        self.check(function, getattr(self.library, function)(*arguments))

    def check(self, what: str, code: int) -> None:
        if code:
            meaning = self.library.ncclGetErrorString(code).decode().partition(" (")[0]
            raise NcclError(f"{what} returned error {code} ({meaning})")

    def version(self) -> int:
        """22809 for 2.28.9."""
        code = c_int()
        self.call("ncclGetVersion", byref(code))
        return code.value

    def unique_id(self) -> str:
        """A new communicator's id, in hex. The ranks meet in this process, which has to outlive their joining."""
        unique = _UniqueId()
        self.call("ncclGetUniqueId", byref(unique))
        return bytes(unique).hex()


class Communicator:
    """One rank, on the GPU whose context is current. Making one blocks until all the ranks have joined.

    Each collective has a `start_`, in which NCCL connects what it needs, and a `finish_`, which waits for the GPU and
    raises `WrongValues` unless the result is exact. No rank's process may end before every rank has finished.
    """

    def __init__(self, nccl: Nccl, cuda: Cuda, unique_id: str, rank: int, ranks: int, capacity: int) -> None:
        """`capacity` is the largest message, in bytes. Twice that is allocated."""
        self._nccl, self._cuda, self.rank, self.ranks = nccl, cuda, rank, ranks
        self._input, self._output = cuda.allocate(capacity), cuda.allocate(capacity)
        self._stream = cuda.get(c_void_p, "cuStreamCreate", 0)
        self._handle = c_void_p()
        self._round = self._size = 0
        unique = _UniqueId.from_buffer_copy(bytes.fromhex(unique_id))
        nccl.call("ncclCommInitRank", byref(self._handle), ranks, unique, rank)

    def start_allreduce(self, size: int) -> None:
        self._round, self._size = self._round + 1, size
        self._fill(self._input, size, self._values(self.rank))
        self._enqueue_allreduce()

    def finish_allreduce(self) -> None:
        self._wait()
        sums = map(sum, zip(*map(self._values, range(self.ranks))))
        self._compare(self._output, self._size, sums, "sums")

    def allreduce(self, size: int) -> None:
        self.start_allreduce(size)
        self.finish_allreduce()

    def time_allreduce(self, size: int, iterations: int = 20) -> float:
        """Seconds for one allreduce, as nccl-tests times it: out of place, in a queue, after a warm-up."""
        self.allreduce(size)
        self._enqueue_allreduce()  # the ranks leave it together, however long each took to compare
        self._wait()
        start = time.perf_counter()
        for _ in range(iterations):
            self._enqueue_allreduce()
        self._wait()
        return (time.perf_counter() - start) / iterations

    def start_exchange(self, size: int) -> None:
        """Send `size` bytes to each other rank, and receive as much from each."""
        self._round, self._size = self._round + 1, size
        self._fill(self._input, size, self._values(self.rank))
        count = c_size_t(size // _FLOAT_SIZE)
        self._nccl.call("ncclGroupStart")
        for peer in self._peers():
            rest = count, _FLOAT, peer, self._handle, self._stream
            self._nccl.call("ncclSend", c_uint64(self._input), *rest)
            self._nccl.call("ncclRecv", c_uint64(self._output + peer * size), *rest)
        self._nccl.call("ncclGroupEnd")

    def finish_exchange(self) -> None:
        self._wait()
        for peer in self._peers():
            self._compare(self._output + peer * self._size, self._size, self._values(peer), f"values from rank {peer}")

    def _peers(self) -> list[int]:
        return [rank for rank in range(self.ranks) if rank != self.rank]

    def _values(self, rank: int) -> range:
        """One period of what a rank sends. Sums of these stay exact in a float up to 30,000 ranks."""
        first = 1 + rank % 97 + self._round % 97
        return range(first, first + _PERIOD)

    def _enqueue_allreduce(self) -> None:
        buffers = c_uint64(self._input), c_uint64(self._output), c_size_t(self._size // _FLOAT_SIZE)
        self._nccl.call("ncclAllReduce", *buffers, _FLOAT, _SUM, self._handle, self._stream)

    def _wait(self) -> None:
        """After a network error the kernel waits for ever, and only the communicator knows."""
        state = c_int()
        while not self._idle():
            self._nccl.call("ncclCommGetAsyncError", self._handle, byref(state))
            self._nccl.check("the transfer", 0 if state.value == _IN_PROGRESS else state.value)
            time.sleep(50e-6)

    def _idle(self) -> bool:
        try:
            self._cuda.call("cuStreamQuery", self._stream)
        except CudaError as error:
            if error.code == _NOT_READY:
                return False
            raise
        return True

    def _fill(self, address: int, size: int, period: Iterable[int]) -> None:
        for offset, block in _blocks(size, period):
            self._cuda.upload(address + offset, block)

    def _compare(self, address: int, size: int, period: Iterable[int], what: str) -> None:
        for offset, block in _blocks(size, period):
            found = self._cuda.download(address + offset, len(block))
            if found != block:
                pairs = enumerate(zip(array("f", found), array("f", block)), offset // _FLOAT_SIZE)
                at, (value, right) = next((at, pair) for at, pair in pairs if pair[0] != pair[1])
                raise WrongValues(f"element {at} of {size // _FLOAT_SIZE} {what} is {value:.9g}, not {right:.9g}")


def _blocks(size: int, period: Iterable[int]) -> Iterator[tuple[int, bytes]]:
    """`size` bytes of repeated floats, in pieces, each with its offset."""
    once = array("f", period).tobytes()
    block = once * min(_PERIODS_A_BLOCK, size // len(once) + 1)
    for offset in range(0, size, len(block)):
        yield offset, block[: size - offset]
