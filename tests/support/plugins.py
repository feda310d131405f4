"""NCCL plugins built with gcc, and an NCCL that has nothing but its version."""

from tests.support.elf import library


def nccl_library(folder, version="2.28.9"):
    return library(folder / "libnccl.so.2", f'const char version[] = "NCCL version {version}+cuda13.0";')


def plugin(path, *symbols, calls=None, needs=()):
    """`calls` is a function that it refers to and does not define."""
    source = f"extern int {calls}(void);" if calls else ""
    source += "".join(f"int (*{symbol}[32])(void) = {{{calls or 0}}};" for symbol in symbols)
    return library(path, source, needs=needs)
