"""Compares what a GPU computed with what the CPU computes from the same inputs."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch

#: The largest error, as a share of the largest value. It allows for half precision and TF32.
TOLERANCE = 0.02


class WrongResult(Exception):
    """A result is further from its reference than rounding explains."""


def samples(*shapes: Sequence[int], dtype: Any = None) -> list[Any]:
    """The same tensors on every run. torch.manual_seed is avoided, as it can import the whole compiler."""
    generator = torch.Generator()
    generator.manual_seed(1)
    return [torch.randn(*shape, generator=generator).to(dtype or torch.float32) for shape in shapes]


def expect(what: str, result: Any, reference: Any, tolerance: float = TOLERANCE) -> None:
    result, reference = result.detach().cpu().double(), reference.detach().double()
    error = float((result - reference).abs().max() / reference.abs().max())
    if not error <= tolerance:  # true of NaN too
        raise WrongResult(f"{what} differs from the CPU's by {error:.1%} of the largest value")


def compare(
    job: Callable[..., Any],
    inputs: Sequence[Any],
    device: Any,
    *,
    reference: Callable[..., Any] | None = None,
    backward: bool = False,
    tolerance: float = TOLERANCE,
) -> None:
    """Run `job` on the device, and `reference` (or else `job`) on the CPU in double precision."""
    there = [tensor.to(device, copy=True).requires_grad_(backward) for tensor in inputs]
    here = [tensor.double().requires_grad_(backward) for tensor in inputs]
    result, expected = job(*there), (reference or job)(*here)
    expect("the result", result, expected, tolerance)
    if backward:
        for output in (result, expected):
            (output * output.detach()).sum().backward()  # given a gradient, backward() would import sympy
        for number, (one, other) in enumerate(zip(there, here), 1):
            expect(f"the gradient of input {number}", one.grad, other.grad, tolerance)


def attention(query: Any, key: Any, value: Any) -> Any:
    """Each is (batch, heads, sequence, size)."""
    return (query @ key.transpose(-1, -2) / query.shape[-1] ** 0.5).softmax(-1) @ value
