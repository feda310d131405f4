"""What the engine takes from the matrix."""

from functools import cache

from envdoctor.matrix.build import alternative, build_of, cpu_of
from envdoctor.matrix.catalog import Catalog
from envdoctor.matrix.known_good import known_good
from envdoctor.matrix.machine import machine_for
from envdoctor.matrix.tables import advisories, cuda_table, transformer_engine_needs
from envdoctor.model.facts import System, Torch
from envdoctor.model.known_good import Advisories, Alternative
from envdoctor.model.request import Request
from envdoctor.model.snapshot import Snapshot
from envdoctor.model.vendor_versions import series


def context(snapshot: Snapshot, baseline: Snapshot | None, request: Request) -> list[object]:
    """The things that checks may ask for by type, beside the snapshot's facts."""
    machine = machine_for(snapshot, request)
    known = known_good(snapshot, baseline, Catalog(request.images_dirs))
    build = build_of(snapshot, known, machine)
    other = Alternative(cache(lambda: alternative(build, machine, cpu_of(snapshot))))
    engine = snapshot.components().version("transformer-engine")
    needs = transformer_engine_needs(engine) if engine else None
    return [machine, known, build, other, cuda_table(), Advisories(advisories()), *filter(None, [needs])]


def snapshot_of_entry(name: str, request: Request) -> Snapshot:
    entry = Catalog(request.images_dirs).named(name)
    snapshot = Snapshot(f"matrix:{entry.name}", "matrix").with_facts(entry)
    if request.platform:
        arm = "arm64" in request.platform or "aarch64" in request.platform
        snapshot = snapshot.with_facts(System(architecture="aarch64" if arm else "x86_64"))
    elif len(entry.architectures) == 1 and entry.recorded:
        snapshot = snapshot.with_facts(System(architecture=next(iter(entry.architectures))))
    if not entry.versions.keys() >= {"torch", "cuda"}:
        return snapshot  # a `Torch` without a CUDA would be a CPU build
    architectures = entry.architectures.get(cpu_of(snapshot), ())
    return snapshot.with_facts(
        Torch(entry.versions["torch"], cuda=series(entry.versions["cuda"]), architectures=architectures)
    )
