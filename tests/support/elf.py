"""Builds small real shared libraries with gcc."""

import subprocess
from pathlib import Path


def library(path, source="", *, soname=None, needs=(), rpath=None, runpath=None, flags=()):
    """Compile C `source` into `path`. `needs` are paths of libraries to link. `soname=False` gives it none."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    options = [f"-Wl,-soname,{soname or path.name}"] if soname is not False else []
    if rpath is not None:
        options += ["-Wl,--disable-new-dtags", f"-Wl,-rpath,{rpath}"]
    if runpath is not None:
        options += ["-Wl,--enable-new-dtags", f"-Wl,-rpath,{runpath}"]
    path.unlink(missing_ok=True)
    command = ["gcc", "-shared", "-fPIC", "-o", path, "-x", "c", "-", "-x", "none", "-Wl,--no-as-needed"]
    subprocess.run([*command, *needs, *options, *flags], input=source, text=True, check=True)
    return path
