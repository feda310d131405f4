"""Whether NCCL makes full use of cards that work: over RDMA, straight from GPU memory, and on EFA."""

from collections.abc import Iterator

from envdoctor.api import (
    Allreduce,
    Category,
    CudaDriver,
    Environment,
    KernelDriver,
    Level,
    NcclPlugins,
    NcclSettings,
    Outcome,
    Rdma,
    Verbs,
    VerbsLibrary,
    check,
    commented,
    listed,
    ok,
    skip,
    unset,
    warn,
)

from ._plugins import choose
from ._rdma import (
    NO_PORT,
    lost_rdma,
    selected,
    switched_off,
    usable_ports,
)
from ._settings import origin, removal, shown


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
