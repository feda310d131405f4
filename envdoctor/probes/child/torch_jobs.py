"""The smallest real job of each library that comes with torch."""

from __future__ import annotations

from typing import Any

import torch

from . import Skip
from .reference import attention, compare, expect, samples


def kernel(device: Any) -> None:
    compare(torch.mul, samples([1024], [1024]), device)


def gemm(device: Any) -> None:
    """Without a bias torch calls cuBLAS, and with one cuBLASLt."""
    compare(torch.mm, samples([64, 64], [64, 64]), device)
    compare(torch.addmm, samples([64], [64, 64], [64, 64], dtype=torch.float16), device)


def _need_cudnn() -> None:
    if not torch.backends.cudnn.is_available():
        raise Skip("this torch was built without cuDNN")


def convolution(device: Any) -> None:
    _need_cudnn()
    compare(torch.conv2d, samples([2, 8, 16, 16], [8, 8, 3, 3]), device, backward=True)


def cudnn_attention(device: Any) -> None:
    _need_cudnn()
    backends = torch.backends.cuda
    if not hasattr(backends, "can_use_cudnn_attention"):
        raise Skip("torch before 2.5 does not offer cuDNN's attention")
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def job(*inputs: Any) -> Any:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            if not backends.can_use_cudnn_attention(backends.SDPAParams(*inputs, None, 0.0, False, False)):
                raise Skip("torch does not use cuDNN's attention on this GPU")
            return torch.nn.functional.scaled_dot_product_attention(*inputs)

    compare(job, samples(*[[1, 2, 128, 64]] * 3, dtype=torch.float16), device, reference=attention)


def rnn(device: Any) -> None:
    """The one job that loads libcudnn_adv."""
    _need_cudnn()
    [sequence], lstm = samples([4, 2, 16]), torch.nn.LSTM(16, 16)
    expected, _ = lstm(sequence)
    result, _ = lstm.to(device)(sequence.to(device))
    expect("the result", result, expected)


def nvrtc(device: Any) -> None:
    """By the path that torch's own special functions take."""
    from torch.cuda.jiterator import _create_jit_fn

    job = _create_jit_fn("template <typename T> T probe(T x, T y) { return x * y + x; }")
    compare(job, samples([1024], [1024]), device, reference=lambda x, y: x * y + x)
