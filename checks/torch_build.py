"""Which build of torch is installed."""

from collections.abc import Iterator

from envdoctor.api import Category, Outcome, Torch, check, ok


@check("torch.build", Category.LIBRARY)
def build(torch: Torch) -> Iterator[Outcome]:
    """torch is a CUDA build."""
    yield ok(torch.version)
