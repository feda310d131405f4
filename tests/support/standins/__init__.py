"""A machine with any number of GPUs and faults, made of stand-ins for libcuda, libnvidia-ml and torch.

standin.h says how faults are written, and each C file lists its readings.
"""

import shutil
import sys
import venv
from pathlib import Path

from tests.support.elf import library

SOURCES = Path(__file__).parent
DRIVER = "580.178.04"


def build_driver(folder, cuda=SOURCES / "cuda.c", version=DRIVER):
    """Build both libraries into `folder`, named as the driver's are. `cuda` may be a file that includes cuda.c."""
    for stem, source in (("libcuda", cuda), ("libnvidia-ml", SOURCES / "nvml.c")):
        flags = [f"-I{SOURCES}", f"-I{Path(source).parent}", f'-DDRIVER_VERSION="{version}"', "-Wall", "-Werror"]
        built = library(Path(folder, f"{stem}.so.{version}"), source.read_text(), soname=f"{stem}.so.1", flags=flags)
        Path(folder, f"{stem}.so.1").symlink_to(built.name)
    return Path(folder)


def build_python(folder, cuda="13.0"):
    """Make a venv that holds the stand-in torch, and return its interpreter. With `cuda=None` it is a CPU build."""
    venv.create(folder, symlinks=True)
    packages = Path(folder, "lib", f"python3.{sys.version_info.minor}", "site-packages")
    (packages / "torch").mkdir()
    shutil.copy(SOURCES / "torch.py", packages / "torch" / "__init__.py")
    (packages / "torch" / "version.py").write_text(f"__version__ = '2.11.0+cu130'\ncuda = {cuda!r}\n")
    return Path(folder, "bin", "python")


def machine(driver, *faults, gpus=8):
    """The variables under which a process finds that machine: `machine(folder, "links_down@3=0x4", "cuInit=802")`."""
    return {
        "LD_LIBRARY_PATH": str(driver),
        "STANDIN": " ".join([f"gpus={gpus}", *faults]),
        "STANDIN_FOLDER": str(driver),
    }


def pci(gpu):
    return f"0000:{0x1A + 0x0E * gpu:02x}:00.0"


def uuid(gpu):
    return f"GPU-{f'{0xA0 + gpu:x}' * 4}-0000-0000-0000-000000000000"
