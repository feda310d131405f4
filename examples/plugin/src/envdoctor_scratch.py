"""Checks that the job can write to the folder that SCRATCH names."""

from collections.abc import Iterator
from dataclasses import dataclass

from envdoctor.api import Category, Fact, Lab, Level, Outcome, Step, Unavailable, check, ok, probe, size, step_problem

# A dead file server blocks for ever, so the writing happens in a child with a deadline.
WRITE = """
import shutil, tempfile
from envdoctor_probe import args, note, step

with step("write", limit=10), tempfile.TemporaryFile(dir=args["folder"]) as file:
    file.write(b"test")
    note(free=shutil.disk_usage(args["folder"]).free)
"""


@dataclass(frozen=True)
class Scratch(Fact, key="site.scratch", level=Level.QUICK):
    folder: str
    write: Step
    free: int = 0


@probe("scratch folder")
def scratch(lab: Lab) -> Scratch:
    folder = lab.env.get("SCRATCH")
    if not folder:
        raise Unavailable("SCRATCH is not set")
    run = lab.run(WRITE, args={"folder": folder})
    return Scratch(folder, run.steps[0], run.values.get("free", 0))


@check("site.scratch", Category.CONTAINER)
def writable(scratch: Scratch) -> Iterator[Outcome]:
    """The job can write to its scratch folder."""
    if scratch.write.passed:
        yield ok(f"{size(scratch.free)} free in {scratch.folder}")
    else:
        fix = f"Add --container-mounts={scratch.folder}:{scratch.folder}."
        yield step_problem(scratch.write, f"Writing to {scratch.folder}", fix=fix, subject=scratch.folder)
