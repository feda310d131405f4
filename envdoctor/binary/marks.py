"""What a library of the GPU stack says of itself, read without loading it."""

from dataclasses import dataclass

from envdoctor.binary.elf import ElfFile


@dataclass(frozen=True)
class Marks:
    version: str | None = None
    built_with_cuda: str | None = None
    architectures: tuple[str, ...] = ()
    stub: bool = False
    compat_branches: tuple[int, ...] = ()


def read_marks(file: ElfFile, soname: str | None, path: str) -> Marks:
    return Marks()
