"""Which RDMA ports NCCL would use, and what stands in the way."""

from collections.abc import Iterable
from statistics import multimode

from envdoctor.api import (
    Action,
    Ending,
    Level,
    NameList,
    NcclSettings,
    Outcome,
    Rdma,
    RdmaDevice,
    RdmaPort,
    Verbs,
    VerbsLibrary,
    skip,
    table,
    warn,
)

from ._settings import at_run_time

LINK_LAYERS = ("InfiniBand", "Ethernet")
#: One wording for every check, so that they share a line of the report.
NO_PORT = skip("Not examined: no RDMA port of that kind is in use.")


def selection(settings: NcclSettings) -> NameList:
    return NameList.parse(settings.get("NCCL_IB_HCA") or "")


def switched_off(settings: NcclSettings) -> bool:
    return bool(settings.number("NCCL_IB_DISABLE")) or (settings.get("NCCL_NET") or "").lower() == "socket"


def named(settings: NcclSettings, device: str) -> bool:
    """Whether NCCL_IB_HCA asks for this very device, rather than for a family such as `mlx5`."""
    wanted = selection(settings)
    return not wanted.exclude and any(name == device for name, _ in wanted.entries)


def selected(rdma: Rdma, settings: NcclSettings) -> list[RdmaPort]:
    """The active ports that NCCL's own IB network would take. EFA is not among them: it needs a plugin."""
    wanted = selection(settings)
    ports = [port for device in rdma.devices if not device.efa for port in device.ports]
    return [
        port
        for port in ports
        if port.active and port.link_layer in LINK_LAYERS and wanted.takes(port.device, port.number)
    ]


def side_ports(rdma: Rdma, settings: NcclSettings) -> list[RdmaPort]:
    """Selected ports that are slower than most and not asked for by name, as those for storage and management are.

    NCCL gives each GPU the cards to which it has most bandwidth (ncclTopoGetLocal), so it passes these over.
    """
    ports = selected(rdma, settings)
    usual = max(multimode(port.rate for port in ports if port.rate), default=0)
    return [port for port in ports if port.rate and port.rate < usual and not named(settings, port.device)]


def wanted_devices(rdma: Rdma, settings: NcclSettings) -> list[RdmaDevice]:
    """The devices that the job would use if nothing were missing."""
    if switched_off(settings):
        return []
    names = {port.device for port in selected(rdma, settings)}
    return [one for one in rdma.devices if one.name in names or (one.efa and any(port.active for port in one.ports))]


def library_works(library: VerbsLibrary) -> bool:
    return bool(library.path) and not library.problems and not library.missing


def usable(device: RdmaDevice, library: VerbsLibrary, verbs: Verbs | None) -> bool:
    """What the probe saw counts before what the files predict."""
    if verbs:
        return any(
            one.name == device.name and one.step.ending in (Ending.PASSED, Ending.SKIPPED) for one in verbs.devices
        )
    providers = [one for one in library.providers if one.name == device.provider]
    provided = all(one.path and one.configured and not one.problems for one in providers)
    return library_works(library) and device.has_node and provided


def usable_ports(rdma: Rdma, settings: NcclSettings, library: VerbsLibrary, verbs: Verbs | None) -> list[RdmaPort]:
    names = {device.name for device in wanted_devices(rdma, settings) if usable(device, library, verbs)}
    return [port for port in selected(rdma, settings) if port.device in names]


def port_table(ports: Iterable[RdmaPort]) -> list[str]:
    return table(
        (port.name, port.state, port.physical_state, port.link_layer, f"{port.rate:g} Gb/s" if port.rate else "")
        for port in ports
    )


def lost_rdma(
    settings: NcclSettings,
    level: Level,
    cause: str,
    *,
    fix: str,
    evidence: Iterable[str] = (),
    subject: str | None = None,
    action: Action | None = None,
) -> Outcome:
    """The outcome when no port is left to NCCL: it falls back to sockets, unless NCCL_NET forbids that."""
    if demanded := settings.get("NCCL_NET"):
        summary = f"{cause}, so NCCL cannot start with NCCL_NET={demanded}."
        return at_run_time(level, summary, fix=fix, evidence=evidence, subject=subject, action=action)
    summary = f"{cause}, so NCCL will use TCP sockets between nodes, many times slower."
    return warn(summary, fix=fix, evidence=evidence, subject=subject, action=action)
