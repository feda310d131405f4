"""What the engine takes from the matrix."""

from envdoctor.model.request import Request
from envdoctor.model.snapshot import Snapshot
from envdoctor.util.errors import InputError


def context(snapshot: Snapshot, baseline: Snapshot | None, request: Request) -> list[object]:
    """The things that checks may ask for by type, beside the snapshot's facts."""
    return []


def snapshot_of_entry(name: str, request: Request) -> Snapshot:
    raise InputError(f"There is no matrix entry {name}.")
