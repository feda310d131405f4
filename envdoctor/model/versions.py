"""Version numbers as the GPU stack writes them."""

import re


def numbers(version: str) -> tuple[int, ...]:
    """The leading numbers: (2, 28, 3) for `2.28.3-1+cuda13.0`, and () if there are none."""
    match = re.match(r"v?(\d{1,12}(?:\.\d{1,12})*)", version.strip())
    return tuple(map(int, match[1].split("."))) if match else ()


def same_release(one: str, other: str) -> bool:
    """Whether two versions agree in every number that both give: `9.1.0` and `9.1.0.70` do."""
    return all(a == b for a, b in zip(numbers(one), numbers(other), strict=False))


def from_code(family: str, code: int) -> str:
    """The version that a library's own call returns as one integer."""
    if family == "cuda":
        return f"{code // 1000}.{code % 1000 // 10}"
    major = 10000 if code >= 10000 else 1000  # NCCL up to 2.8 and cuDNN up to 8 had one digit for the minor
    return f"{code // major}.{code % major // 100}.{code % 100}"
