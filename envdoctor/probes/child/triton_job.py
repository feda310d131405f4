"""A Triton kernel. It has a module of its own, as Triton reads a kernel's source and its globals."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from .reference import compare, samples

_SIZE, _BLOCK = 1024, 256


@triton.jit  # type: ignore[untyped-decorator]
def _multiply(x, y, out, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]  # Triton compiles annotations too
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at) * tl.load(y + at))


def run(device: Any) -> None:
    def job(x: Any, y: Any) -> Any:
        out = torch.empty_like(x)
        _multiply[(_SIZE // _BLOCK,)](x, y, out, BLOCK=_BLOCK)
        return out

    compare(job, samples([_SIZE], [_SIZE]), device, reference=torch.mul)
