"""The stand-in machine with links between its GPUs, and an NCCL that runs on it. peers.c and nccl.c list the faults."""

from pathlib import Path

from tests.support.elf import library
from tests.support.standins import SOURCES, build_driver


def build_node(folder):
    """Build libcuda, libnvidia-ml and libnccl into `folder`, which `machine` then takes."""
    build_driver(folder, SOURCES / "peers.c")
    source = (SOURCES / "nccl.c").read_text() + 'const char version[] = "NCCL version 2.28.9+cuda13.0";'
    needs, flags = [Path(folder, "libcuda.so.1")], [f"-I{SOURCES}", "-O2", "-pthread"]
    library(Path(folder, "libnccl.so.2"), source, needs=needs, flags=flags)
    return Path(folder)
