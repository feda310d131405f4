"""Tells what a TARGET is, and opens it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from envdoctor.model.codec import snapshot_from_json
from envdoctor.model.request import Request
from envdoctor.model.snapshot import Snapshot
from envdoctor.sources.filesystem import Target
from envdoctor.sources.folder import Folder
from envdoctor.util.files import read_text
from envdoctor.util.progress import Progress

TEXT_LIMIT = 16 << 20


@contextmanager
def open_target(spec: str, request: Request, progress: Progress) -> Iterator[Target | Snapshot]:
    """Any TARGET but `here` and `matrix:NAME`."""
    path = Path(spec)
    if path.is_dir():
        yield Target(spec, Folder(spec), {})
    else:
        yield snapshot_from_json(read_text(path, TEXT_LIMIT), spec)
