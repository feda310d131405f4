"""The settings that choose NCCL's interface and its network."""

import ipaddress
from collections.abc import Iterator
from dataclasses import replace

from envdoctor.api import (
    Allreduce,
    Category,
    Interfaces,
    Level,
    NcclPlugins,
    NcclSettings,
    Outcome,
    Rdma,
    Setting,
    SocketChoice,
    VerbsLibrary,
    check,
    commented,
    fail,
    info,
    listed,
    nccl_interfaces,
    ok,
    skip,
    table,
    warn,
)

from ._settings import assignment, at_run_time, change, origin, removal, shown

#: Interfaces that lead to containers, virtual machines or the BMC, and that NCCL does not avoid by itself.
LOCAL_ONLY = (
    "veth",
    "docker",
    "br-",
    "virbr",
    "cni",
    "flannel",
    "cali",
    "cilium",
    "lxc",
    "podman",
    "kube-",
    "nodelocaldns",
    "usb",
    "idrac",
)


def _leads_out(choice: SocketChoice) -> bool:
    address = ipaddress.ip_address(choice.address)
    return not (choice.name.startswith(LOCAL_ONLY) or address.is_link_local or address.is_loopback)


def _given(settings: NcclSettings, *only: Setting) -> NcclSettings:
    return replace(settings, effective=only)


@check("settings.interface", Category.NETWORK)
def interface(interfaces: Interfaces, settings: NcclSettings, level: Level) -> Iterator[Outcome]:
    """NCCL finds a network interface, and one that other nodes can reach.

    Every job needs one for its bootstrap, even on one node or over InfiniBand. NCCL_SOCKET_IFNAME lists the starts of
    names, after `^` to exclude and `=` for whole names; if it matches nothing, NCCL stops. Unset, NCCL takes `ib*`, or
    else the first that is not `docker*` or `lo`, and that can be a veth, a container bridge or the BMC's USB port.
    """
    chosen = nccl_interfaces(interfaces, settings)
    asked, family = settings.find("NCCL_SOCKET_IFNAME"), settings.find("NCCL_SOCKET_FAMILY")
    kept = [family] if family else []
    everything = nccl_interfaces(interfaces, _given(settings, *kept, Setting("NCCL_SOCKET_IFNAME", ",,")))
    best = next(filter(_leads_out, nccl_interfaces(interfaces, _given(settings, *kept)) + everything), None)
    there = table(
        (one.name, " ".join(one.addresses) or "no address", "" if one.running else "down")
        for one in sorted(interfaces.interfaces, key=lambda one: not one.addresses)[:12]
    )
    if not chosen:
        usable = listed(choice.name for choice in everything)
        if asked and everything:
            summary = f"{shown(asked)} matches no usable interface, so NCCL cannot start; there is {usable}."
            fix = change(asked, f"={best.name}") if best else removal(asked)
        elif family and nccl_interfaces(interfaces, _given(settings)):
            summary, fix = f"No interface has an address for {shown(family)}, so NCCL cannot start.", removal(family)
        else:
            summary = "No interface is up with an address, so NCCL cannot start."
            fix = commented("ip link set lo up", "or start the container with a network")
        yield at_run_time(level, summary, evidence=there, fix=fix, subject="NCCL_SOCKET_IFNAME")
        return
    first = chosen[0]
    using = f"{first.name} ({first.address})"
    if first.name == "lo" and asked:
        yield info(f"{shown(asked)} puts NCCL on the loopback interface, which serves a job on one node alone.")
    elif not _leads_out(first) and first.name != "lo" and (best or asked):
        yield warn(
            f"{f'With {shown(asked)}, ' if asked else ''}NCCL picks {using}, which other nodes cannot reach.",
            evidence=there,
            fix=assignment("NCCL_SOCKET_IFNAME", f"={best.name if best else 'lo'}"),
            subject=first.name,
        )
    elif asked and (strays := [choice.name for choice in chosen[1:] if choice.name != "lo" and not _leads_out(choice)]):
        yield warn(
            f"{shown(asked)} also takes {listed(strays)}, over which NCCL's sockets cannot reach other nodes.",
            evidence=there,
            fix=change(asked, "=" + (",".join(choice.name for choice in filter(_leads_out, chosen)) or first.name)),
            subject=strays[0],
        )
    else:
        yield ok(f"bootstrap on {using}", evidence=there)


@check("settings.network", Category.NETWORK, after=["plugin.net", "rdma.*"])
def network(
    settings: NcclSettings,
    level: Level,
    plugins: NcclPlugins | None,
    library: VerbsLibrary | None,
    rdma: Rdma | None,
    allreduce: Allreduce | None,
) -> Iterator[Outcome]:
    """If NCCL_NET demands a network, that network is there.

    Without NCCL_NET, NCCL falls back from a plugin to `IB` and then to `Socket`. With it, NCCL refuses to start unless
    the network of that name loads and has a device.
    """
    asked = settings.find("NCCL_NET")
    if not asked or asked.value.lower() == "socket" or (allreduce and allreduce.passed):
        return
    fix = commented(removal(asked), "NCCL then takes the best network that works")
    plugin = plugins.loaded("net") if plugins else None
    if asked.value.lower() == "ib":
        if settings.number("NCCL_IB_DISABLE") and (disable := settings.find("NCCL_IB_DISABLE")):
            summary = f"{shown(asked)} demands the network that {shown(disable)} switches off, so NCCL cannot start."
            usable = rdma is None or any(port.active for port in rdma.ports)
            yield fail(summary, fix=removal(disable) if usable else fix, subject=asked.name)
            return
        if rdma and not any(port.active and port.link_layer in ("InfiniBand", "Ethernet") for port in rdma.ports):
            reason = "no InfiniBand or RoCE port is active" if rdma.devices else "this machine has no RDMA device"
        elif library and not library.path and not rdma:  # with a card, rdma.library says so
            reason = "libibverbs is not installed"
        else:
            yield ok("IB is there") if rdma else skip(f"Not examined: {shown(asked)} depends on the machine.")
            return
    elif plugins is None:
        yield skip(f"Not examined: it is not known which plugin could serve {shown(asked)}.")
        return
    elif asked.value and not plugin and any(one.path or one.asked_by for one in plugins.of("net")):
        yield skip("Not examined: the net plugin does not load.")
        return
    elif not plugin or not asked.value:
        reason = "NCCL's own networks are IB and Socket, and no plugin offers that one"
    elif allreduce and allreduce.network is None and any(map(_refusal, allreduce.network_log)):
        reason = f"the plugin {plugin.path} has another name, or no device"
    else:
        yield skip(f"Not examined: only a running plugin tells whether it serves {shown(asked)}.")
        return
    summary = f"NCCL cannot start with {shown(asked)}: {reason}."
    yield at_run_time(level, summary, evidence=[origin(asked)], fix=fix, subject=asked.name)


def _refusal(line: str) -> bool:
    return "Failed to initialize any NET plugin" in line or line.startswith("Error: network ")
