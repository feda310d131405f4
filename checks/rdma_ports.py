"""RDMA ports: which are up, how fast, which NCCL takes, and under what address."""

from collections import Counter
from collections.abc import Iterator
from statistics import mode

from envdoctor.api import (
    Action,
    Category,
    Container,
    Gid,
    Level,
    NcclSettings,
    Outcome,
    Policy,
    Rdma,
    RdmaPort,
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
    table,
    warn,
)

from ._rdma import (
    LINK_LAYERS,
    NO_PORT,
    lost_rdma,
    named,
    port_table,
    selected,
    selection,
    side_ports,
    switched_off,
    usable_ports,
)
from ._settings import assignment, at_run_time, change, removal, shown

MEND_LINK = "Check the cable, the transceiver and the switch port; a port in INIT waits for a subnet manager."


def _states(ports: list[RdmaPort]) -> str:
    return listed(f"{port.name} is {port.state} ({port.physical_state or 'no link'})" for port in ports)


def _exactly(ports: list[RdmaPort]) -> str:
    """The value of NCCL_IB_HCA that takes these ports and no other."""
    return "=" + ",".join(port.name for port in ports)


def _missed(rdma: Rdma, settings: NcclSettings) -> list[RdmaPort]:
    """Ports that are not active and should be: asked for by name, cabled, or up at some time since the boot."""
    wanted, missed = selection(settings), []
    for device in rdma.devices:
        for port in device.ports:
            alone = not any(other.active for other in device.ports)
            asked = named(settings, device.name) and (alone or (device.name, port.number) in wanted.entries)
            cabled = port.link_layer == "InfiniBand" and (port.physical_state == "LinkUp" or port.link_downed > 0)
            if not port.active and wanted.takes(device.name, port.number) and (asked or cabled):
                missed.append(port)
    return missed


@check("rdma.ports", Category.NETWORK)
def ports(rdma: Rdma, settings: NcclSettings, policy: Policy, level: Level) -> Iterator[Outcome]:
    """The RDMA ports that the job counts on are up.

    A port counts if NCCL_IB_HCA names its device, if it has a link or has lost one, or if fewer are active than
    `expect.nics` in --config. Other ports that are down are common: second ports are often not cabled.
    """
    active, down = [port for port in rdma.ports if port.active], [port for port in rdma.ports if not port.active]
    missed, expected = _missed(rdma, settings), policy.expect.nics or 0
    if len(active) < expected:
        suspects = missed or [port for port in down if port.physical_state != "Disabled"] or down
        yield at_run_time(
            level,
            f"{len(active)} of the {count(expected, 'expected RDMA port')} {'is' if len(active) == 1 else 'are'} active"
            + (f": {_states(suspects)}." if suspects else "."),
            evidence=port_table(rdma.ports),
            fix=MEND_LINK if suspects else "Look for the missing cards with `lspci` and `ibstat` on the node.",
            subject=suspects[0].device if suspects else None,
            action=Action.DRAIN_NODE,
        )
    elif rdma.unlisted and not switched_off(settings):
        cause = f"The InfiniBand card at {listed(rdma.unlisted)} has no RDMA device in /sys/class/infiniband"
        fix = commented("modprobe mlx5_ib", "on the node; if the node has the device, give it to the container")
        yield lost_rdma(settings, level, cause, fix=fix, subject=rdma.unlisted[0])
    elif not rdma.devices:
        yield info('There is no RDMA hardware, so NCCL\'s "No device found" and its lines on libibverbs are harmless.')
    elif switched_off(settings):
        yield skip("Not examined: NCCL's settings switch RDMA off.")
    elif missed and (left := selected(rdma, settings)):
        summary = f"{_states(missed)}, so NCCL has only {count(len(left), 'port')} on this node."
        yield warn(
            summary, evidence=port_table(rdma.ports), fix=MEND_LINK, subject=missed[0].device, action=Action.DRAIN_NODE
        )
    elif dead := missed or [port for port in down if not active and port.physical_state == "Polling"]:
        yield lost_rdma(
            settings,
            level,
            _states(dead),
            evidence=port_table(rdma.ports),
            fix=MEND_LINK,
            subject=dead[0].device,
            action=Action.DRAIN_NODE,
        )
    else:
        if down:
            summary = f"{_states(down)}, which is usual for a port that is not cabled; nothing asks for it."
            yield info(summary, subject=down[0].device)
        yield ok(f"{len(active)} of {count(len(rdma.ports), 'port')} active", evidence=port_table(rdma.ports))


def _kind(rdma: Rdma, port: RdmaPort) -> tuple[str, str]:
    """The link layer and the card's generation, which is the first number of its firmware: 28 for a ConnectX-7."""
    firmware = next(device.firmware for device in rdma.devices if device.name == port.device)
    return port.link_layer, (firmware or "").partition(".")[0]


@check("rdma.rate", Category.NETWORK)
def rate(rdma: Rdma, settings: NcclSettings, policy: Policy, level: Level) -> Iterator[Outcome]:
    """No port that NCCL uses has come up slow.

    A ring goes at the pace of its slowest link. A port is slow if it is below `expect.nic_rate` in --config, or if it
    alone is slower than three or more others of its link layer and generation. Ports for storage and management
    often differ: they come in pairs, or are on another kind of card.
    """
    in_use = selected(rdma, settings) or [port for one in rdma.devices if one.efa for port in one.ports if port.active]
    rates = {port: port.rate for port in in_use if port.rate}
    if not rates:
        yield NO_PORT
        return
    evidence, kind = port_table(rates), mode(_kind(rdma, port) for port in rates)
    if floor := policy.expect.nic_rate:
        slow = [port for port in rates if rates[port] < floor]
        if slow and len(rates) - len(slow) < (policy.expect.nics or len(rates)):
            speeds = listed(f"{port.name} runs at {rates[port]:g} Gb/s" for port in slow)
            summary = f"{speeds}, below the {floor:g} Gb/s expected."
            yield at_run_time(
                level, summary, evidence=evidence, fix=MEND_LINK, subject=slow[0].device, action=Action.DRAIN_NODE
            )
            return
    else:
        alike = {port: speed for port, speed in rates.items() if _kind(rdma, port) == kind}
        usual = mode(alike.values())
        slow = [port for port, speed in alike.items() if speed < usual]
        if len(slow) == 1 and len(alike) > 3:
            yield warn(
                f"{slow[0].name} runs at {alike[slow[0]]:g} Gb/s, and the other ports at {usual:g}.",
                evidence=evidence,
                fix="Check its cable and its switch port. If it is not for NCCL, leave it out of NCCL_IB_HCA.",
                subject=slow[0].device,
            )
            return
    yield ok(listed(f"{number} x {speed:g} Gb/s" for speed, number in Counter(rates.values()).most_common()))


@check("rdma.selection", Category.NETWORK, after=["rdma.ports"])
def hca(rdma: Rdma, settings: NcclSettings, level: Level, container: Container | None) -> Iterator[Outcome]:
    """NCCL_IB_HCA takes the ports that were meant, and all of one kind.

    It lists the starts of names, so `mlx5_1` takes mlx5_10 as well, unless the list begins with `=`. There are no
    wildcards, and `^` and `=` count only at the very start. If it matches nothing, NCCL goes on over TCP.
    """
    asked, wanted, taken = settings.find("NCCL_IB_HCA"), selection(settings), selected(rdma, settings)
    active = [port for port in rdma.ports if port.active and port.link_layer in LINK_LAYERS]
    if not active or switched_off(settings):
        yield NO_PORT
        return
    evidence, devices = port_table(rdma.ports), {device.name for device in rdma.devices}
    matches = {
        entry: [one for one in rdma.ports if wanted.only(entry).takes(one.device, one.number)]
        for entry in wanted.entries
    }
    idle = [name + (f":{port}" if port is not None else "") for (name, port), found in matches.items() if not found]
    extra = [
        port
        for (name, _), found in matches.items()
        for port in found
        if name in devices and port.active and all(port.device != other for other, _ in wanted.entries)
    ]
    layers = Counter(port.link_layer for port in taken)
    if asked and not taken:
        if not _missed(rdma, settings):
            cause = f"{shown(asked)} takes none of {listed(port.name for port in active)}"
            yield lost_rdma(settings, level, cause, evidence=evidence, fix=removal(asked), subject=asked.name)
    elif asked and extra:
        verb = "leaves out" if wanted.exclude else "takes"
        exact = "^=" + asked.value[1:] if wanted.exclude else "=" + asked.value
        summary = (
            f"{shown(asked)} also {verb} {listed(port.name for port in extra)}, as it matches the starts of names."
        )
        yield warn(summary, evidence=evidence, fix=change(asked, exact), subject=extra[0].device)
    elif asked and idle and not wanted.exclude:
        summary = f"{shown(asked)} names {listed(idle)}, which this node does not have."
        fix = commented(change(asked, _exactly(taken)), "if the card should be there, look for it with lspci")
        yield warn(summary, evidence=evidence, fix=fix, subject=idle[0])
    elif len(layers) > 1:
        mixed = f"{layers['InfiniBand']} InfiniBand and {layers['Ethernet']} RoCE ports"
        summary = f"NCCL may use {mixed}, which cannot talk to each other"
        fix = assignment(
            "NCCL_IB_HCA",
            _exactly([port for port in taken if port.link_layer == max(LINK_LAYERS, key=layers.__getitem__)]),
        )
        side = side_ports(rdma, settings)
        if len({port.link_layer for port in taken if port not in side}) == 1:
            yield info(f"{summary}; it prefers the faster ones, which are of one kind.", evidence=evidence, fix=fix)
        elif container and (container.nodes or 1) > 1:
            yield warn(f"{summary}.", evidence=evidence, fix=fix, subject="NCCL_IB_HCA")
        else:
            yield info(f"{summary}; that matters only between nodes.", evidence=evidence, fix=fix)


def _routable(gid: Gid) -> bool:
    return gid.version != 1 and not gid.address.startswith("fe80:")


@check("rdma.gids", Category.NETWORK, after=["rdma.library", "rdma.devices", "rdma.selection"])
def gids(
    rdma: Rdma,
    library: VerbsLibrary,
    settings: NcclSettings,
    level: Level,
    container: Container | None,
    verbs: Verbs | None,
) -> Iterator[Outcome]:
    """Each RoCE port has the address that NCCL will use.

    From 2.21 NCCL looks for a RoCE v2 address itself, and NCCL_IB_GID_INDEX is best left unset: indexes differ between
    nodes and containers. Older releases take index 0, a link-local RoCE v1 address that no router passes on.
    """
    usable, side = usable_ports(rdma, settings, library, verbs), side_ports(rdma, settings)
    main = [port for port in usable if port not in side] or usable
    roce = [port for port in main if port.link_layer == "Ethernet"]
    if not roce:
        yield NO_PORT
        return
    asked, automatic = settings.find("NCCL_IB_GID_INDEX"), settings.since("2.21")
    index = settings.number("NCCL_IB_GID_INDEX", -1 if automatic else 0)
    using = shown(asked) if asked else f"NCCL {settings.nccl}"
    best = {port: [gid for gid in port.gids if _routable(gid)] for port in roce}
    taken = {port: [gid for gid in port.gids if index in (-1, gid.index)] for port in roce}
    empty = [port for port in roce if not taken[port]]
    local = [port for port in roce if best[port] and not any(map(_routable, taken[port]))]
    if not empty and not local:
        yield ok("RoCE v2 addresses" if all(best.values()) else "RoCE, with link-local addresses")
        return
    first = (empty or local)[0]
    evidence = table(
        (first.name, gid.index, gid.address, f"RoCE v{gid.version or '?'}", gid.interface or "")
        for gid in first.gids[:8]
    )
    if not first.gids:
        fix = "Give the card's interface an address, and the container that interface (docker run --network=host)."
        summary = f"The RoCE port {listed(port.name for port in empty)} has no address (GID) here"
    else:
        choice = min(best[first] or first.gids, key=lambda gid: not gid.address.startswith("::ffff:"))
        fix = removal(asked) if asked and automatic else export("NCCL_IB_GID_INDEX", str(choice.index))
        what = "empty" if empty else "RoCE v1 or link-local"
        summary = f"{using} takes GID {index}, which is {what} on {listed(port.name for port in empty or local)}"
    if empty and container and (container.nodes or 1) > 1:
        yield at_run_time(level, f"{summary}, so it cannot connect.", evidence=evidence, fix=fix, subject=first.device)
    else:
        yield warn(
            f"{summary}, so a job on several nodes may not connect.", evidence=evidence, fix=fix, subject=first.device
        )
