"""The way from NCCL to an RDMA card: libibverbs, its provider, the device node, and the GPU's memory."""

from collections.abc import Iterator
from dataclasses import dataclass

from envdoctor.api import (
    Action,
    Allreduce,
    Category,
    CudaDriver,
    Ending,
    Environment,
    Host,
    KernelDriver,
    Level,
    NcclPlugins,
    NcclSettings,
    Outcome,
    Rdma,
    RdmaDevice,
    Verbs,
    VerbsLibrary,
    check,
    commented,
    count,
    export,
    info,
    listed,
    ok,
    skip,
    step_problem,
    unset,
    warn,
)

from . import _launchers as launchers
from ._link_words import why_not
from ._plugins import choose
from ._rdma import (
    NO_PORT,
    library_works,
    lost_rdma,
    named,
    selected,
    switched_off,
    usable,
    usable_ports,
    wanted_devices,
)
from ._settings import origin, removal, shown

INSTALL = commented(
    "apt-get update && apt-get install --reinstall -y libibverbs1 ibverbs-providers",
    "in the image; on RPM systems the package is libibverbs",
)


@dataclass(frozen=True)
class Obstacle:
    #: A clause, with {devices} where their names go.
    cause: str
    fix: str
    action: Action
    evidence: tuple[str, ...] = ()

    def of(self, names: list[str]) -> str:
        return self.cause.replace("{devices}", listed(names))


def _library_trouble(library: VerbsLibrary) -> str:
    if not library.path:
        return "libibverbs is not installed"
    if library.problems:
        return f"{library.path} does not load: {why_not(library.problems[0], library.path)}"
    return f"{library.path} lacks {listed(library.missing, 2)}"


@check("rdma.library", Category.NETWORK)
def verbs_library(library: VerbsLibrary, settings: NcclSettings, level: Level, rdma: Rdma | None) -> Iterator[Outcome]:
    """libibverbs loads, wherever there is a card for it.

    NCCL opens libibverbs by name as it starts. If that fails it logs "Failed to open libibverbs.so[.1]" at INFO and
    goes on over TCP. Without an RDMA card that is harmless.
    """
    devices = [device.name for device in wanted_devices(rdma, settings)] if rdma else []
    if library_works(library):
        yield ok("libibverbs loads", evidence=[str(library.path)])
        return
    trouble = _library_trouble(library)
    if devices:
        cause = f"There is RDMA hardware ({listed(devices)}) but {trouble}"
        yield lost_rdma(
            settings, level, cause, fix=INSTALL, subject=library.path or "libibverbs", action=Action.FIX_IMAGE
        )
    elif rdma is None and settings.nccl:
        yield info(f"{trouble}, which matters only on nodes with InfiniBand, RoCE or EFA.", fix=INSTALL)
    else:
        yield NO_PORT


@check("rdma.devices", Category.NETWORK, after=["rdma.library"])
def devices(
    rdma: Rdma, library: VerbsLibrary, settings: NcclSettings, level: Level, host: Host | None, verbs: Verbs | None
) -> Iterator[Outcome]:
    """libibverbs can use each card that sysfs shows.

    It leaves out, in silence, a card whose node in /dev/infiniband is missing or for which it has no provider of its
    own release. From `quick`, a child process opens each card and registers memory with it.
    """
    wanted = wanted_devices(rdma, settings)
    if not wanted or not library_works(library):
        yield skip(f"Not examined: {_library_trouble(library)}.") if wanted else NO_PORT
        return
    steps = {device.name: device.step for device in verbs.devices} if verbs else {}
    for step in [verbs.start, *steps.values()] if verbs else ():
        if step.ending in (Ending.HUNG, Ending.CRASHED, Ending.CUT_SHORT):
            fix = "Read the node's kernel log for the card's driver, and reset the card or the node."
            action = Action.DRAIN_NODE if step.ending is Ending.HUNG else Action.FIX_IMAGE
            what, subject = (f"Opening {step.name}", step.name) if step.name in steps else ("libibverbs", library.path)
            yield step_problem(
                step, what, fix=fix if step.ending is Ending.HUNG else INSTALL, subject=subject, action=action
            )
            return
    working = [device.name for device in wanted if usable(device, library, verbs)]
    blocked: dict[Obstacle, list[str]] = {}
    for device in wanted:
        if device.name not in working:
            blocked.setdefault(_obstacle(device, library, host, verbs), []).append(device.name)
    for obstacle, names in blocked.items():
        cause, fix, evidence = obstacle.of(names), obstacle.fix, obstacle.evidence
        if not working:
            yield lost_rdma(
                settings, level, cause, fix=fix, evidence=evidence, subject=names[0], action=obstacle.action
            )
        elif obstacle.action is Action.FIX_LAUNCH and not any(named(settings, name) for name in names):
            yield info(f"{cause}; that is usual for a job that was given some of a node's cards.", subject=names[0])
        else:
            summary = f"{cause}, so NCCL has only {listed(working)}."
            yield warn(summary, fix=fix, evidence=evidence, subject=names[0], action=obstacle.action)
    if working:
        yield ok(
            f"{count(len(working), 'device')} {'opened' if verbs else 'with a provider'}", evidence=[str(library.path)]
        )


def _obstacle(device: RdmaDevice, library: VerbsLibrary, host: Host | None, verbs: Verbs | None) -> Obstacle:
    passing = launchers.rdma_devices().fix(host)
    step = next((one.step for one in verbs.devices if one.name == device.name), None) if verbs else None
    if step:
        error = step.error.partition("] ")[2] or step.error
        if error.endswith(("Permission denied", "Operation not permitted")):
            return Obstacle(f"This job may not open {{devices}} ({error})", passing, Action.FIX_LAUNCH)
        if error.endswith("Cannot allocate memory"):
            fix = launchers.limit("memlock", "-l", None).fix(host)
            return Obstacle(f"{{devices}} cannot lock memory ({error})", fix, Action.FIX_LAUNCH)
        fix = "Compare the image's rdma-core with the node's driver, and read the node's kernel log."
        return Obstacle(f"libibverbs cannot use {{devices}} ({error})", fix, Action.FIX_IMAGE)
    if not device.node:
        return Obstacle("The kernel offers no verbs device for {devices}", "modprobe ib_uverbs", Action.DRAIN_NODE)
    if not device.has_node:
        return Obstacle("/dev/infiniband has no node for {devices}", passing, Action.FIX_LAUNCH)
    said = tuple(
        line for line in (verbs.warnings if verbs else ()) if device.provider in line and device.name not in line
    )[:2]
    for provider in library.providers:
        lack = "libibverbs has no provider for {devices}:"
        if provider.name != device.provider:
            continue
        if not provider.path:
            others = tuple(f"{path} is for another release of libibverbs" for path in provider.others)
            return Obstacle(f"{lack} {provider.file} is not found", INSTALL, Action.FIX_IMAGE, others + said)
        if provider.problems:
            cause = f"{lack} {provider.path} does not load, as {why_not(provider.problems[0], provider.path)}"
            return Obstacle(cause, INSTALL, Action.FIX_IMAGE, said)
        if not provider.configured:
            cause = f"{lack} nothing in /etc/libibverbs.d names {provider.name}"
            return Obstacle(cause, export("RDMAV_DRIVERS", provider.name), Action.FIX_IMAGE)
    failure = (verbs.start.error,) if verbs and not verbs.start.passed else ()
    return Obstacle(
        "libibverbs does not list {devices}: no provider takes it", INSTALL, Action.FIX_IMAGE, failure + said
    )


@check("rdma.in-use", Category.NETWORK, after=["rdma.library", "rdma.devices", "rdma.ports", "plugin.net"])
def in_use(
    rdma: Rdma, library: VerbsLibrary, settings: NcclSettings, verbs: Verbs | None, allreduce: Allreduce | None
) -> Iterator[Outcome]:
    """NCCL does not choose TCP sockets while there is a working InfiniBand or RoCE port.

    From `standard` this goes by the network that NCCL chose in a real allreduce, and before that by its settings.
    """
    ports, chosen = listed(port.name for port in selected(rdma, settings)), allreduce.network if allreduce else None
    if not ports:
        yield NO_PORT
    elif chosen and chosen != "Socket":
        yield ok(f"NCCL uses {chosen}")
    elif switched_off(settings) and (settings.get("NCCL_NET") or "socket").lower() == "socket":
        causes = [one for name in ("NCCL_NET", "NCCL_IB_DISABLE") if (one := settings.find(name))]
        yield warn(
            f"With {listed(map(shown, causes))}, NCCL leaves {ports} idle and uses TCP sockets between nodes.",
            evidence=map(origin, causes),
            fix="\n".join(map(removal, causes)),
            subject=causes[0].name,
        )
    elif not usable_ports(rdma, settings, library, verbs):
        yield skip("Not examined: libibverbs cannot use any port.")
    elif allreduce and chosen:
        yield warn(
            f"NCCL chose TCP sockets although libibverbs can use {ports}.",
            evidence=[line for line in allreduce.network_log if "IB" in line or "verbs" in line][:5],
            fix=commented(
                "export NCCL_NET=IB NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,NET", "NCCL then stops, and says why"
            ),
        )
    else:
        yield skip("Not examined: no allreduce showed which network NCCL chooses.")


@check("rdma.gpudirect", Category.NETWORK, after=["rdma.library", "rdma.devices"])
def gpudirect(
    rdma: Rdma,
    library: VerbsLibrary,
    settings: NcclSettings,
    driver: KernelDriver,
    cuda: CudaDriver | None,
    verbs: Verbs | None,
) -> Iterator[Outcome]:
    """The cards can reach GPU memory directly.

    GPUDirect RDMA needs either the module nvidia_peermem, or DMA-BUF: the open kernel driver, rdma-core 34 and Linux
    5.12. Without either, NCCL copies all traffic through host memory, and says nothing.
    """
    ports = usable_ports(rdma, settings, library, verbs)
    if not ports or not driver.version:
        yield skip("Not examined: no GPU driver is loaded.") if ports else NO_PORT
        return
    distance = settings.find("NCCL_NET_GDR_LEVEL")
    if distance and distance.value in ("LOC", "0"):
        summary = f"{shown(distance)} switches GPUDirect RDMA off, so traffic between nodes passes through host memory."
        yield warn(summary, fix=removal(distance), subject=distance.name)
        return
    if rdma.peer_memory:
        yield ok("GPUDirect by peermem", evidence=[rdma.peer_memory])
        return
    answers = [device.dma_buf for device in (cuda.devices if cuda else ()) if device.dma_buf is not None]
    in_use = {port.device for port in ports}
    refusing = [one.name for one in (verbs.devices if verbs else ()) if one.dma_buf is False and one.name in in_use]
    switch, load = settings.find("NCCL_DMABUF_ENABLE"), commented("modprobe nvidia_peermem", "on the node")
    if not (all(answers) if answers else driver.open_source):
        lack, fix = "the GPU's driver has no DMA-BUF", load
    elif not library.dma_buf:
        lack, fix = (
            f"{library.path} is too old for DMA-BUF",
            commented(load, "or put rdma-core 34 or later in the image"),
        )
    elif refusing:
        lack, fix = f"the kernel has no DMA-BUF for {listed(refusing)}", load
    elif switch and not settings.number(switch.name, 1):
        lack, fix = f"{shown(switch)} switches DMA-BUF off", removal(switch)
    else:
        yield ok("GPUDirect by DMA-BUF")
        return
    summary = f"There is no GPUDirect RDMA, which costs much bandwidth: nvidia_peermem is not loaded, and {lack}."
    yield warn(summary, fix=fix, subject="nvidia_peermem")


@check("rdma.efa", Category.NETWORK, after=["rdma.library", "rdma.devices", "plugin.net"])
def efa(
    rdma: Rdma,
    plugins: NcclPlugins,
    settings: NcclSettings,
    level: Level,
    environment: Environment,
    allreduce: Allreduce | None,
) -> Iterator[Outcome]:
    """On AWS, NCCL reaches the EFA cards.

    NCCL's own IB network cannot drive EFA. It takes the plugin aws-ofi-nccl and a libfabric with the efa provider, and
    NCCL finds libnccl-net-ofi.so only when NCCL_NET_PLUGIN names it.
    """
    cards = [device.name for device in rdma.devices if device.efa]
    if not cards:
        yield NO_PORT
        return
    there, chosen = f"There is EFA ({listed(cards)})", allreduce.network if allreduce else None
    provider = settings.get("FI_PROVIDER") or environment.get("FI_PROVIDER") or "efa"
    loaded = plugins.loaded("net")
    if (demand := settings.find("NCCL_NET")) and demand.value.lower() == "socket":
        summary = f"{there} but {shown(demand)} keeps NCCL on TCP sockets."
        yield warn(summary, fix=removal(demand), subject=demand.name)
    elif ("efa" in provider.lower()) == provider.startswith("^") and chosen != "Socket":
        yield warn(
            f"{there} but FI_PROVIDER={provider} keeps libfabric off it.",
            fix=unset("FI_PROVIDER"),
            subject="FI_PROVIDER",
        )
    elif chosen and chosen != "Socket":
        yield ok(f"EFA through {chosen}")
    elif loaded and any(name.startswith("libfabric") for name in loaded.needs):
        yield ok("EFA plugin loads", evidence=[str(loaded.path)])
    elif not loaded and any(plugin.path or plugin.asked_by for plugin in plugins.of("net")):
        yield skip("Not examined: the net plugin does not load.")
    else:
        installed = [path for path in plugins.unused if "ofi" in path]
        cause = f"{there} but NCCL loads no plugin for libfabric"
        fix = "Install aws-ofi-nccl and AWS's libfabric in the image, with the EFA installer."
        yield lost_rdma(
            settings,
            level,
            cause,
            fix=choose("net", installed[0]) if installed else fix,
            evidence=[f"{path} is not tried" for path in installed],
            subject=cards[0],
        )
