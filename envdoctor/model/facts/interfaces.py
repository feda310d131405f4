"""The machine's IP interfaces, and NCCL's choice among them."""

import ipaddress
from dataclasses import dataclass

from envdoctor.model.fact import Fact
from envdoctor.model.facts.nccl_settings import NameList, NcclSettings

__all__ = ["Interface", "Interfaces", "SocketChoice", "nccl_interfaces"]

_FAMILIES = {"AF_INET": (4,), "AF_INET6": (6,)}


@dataclass(frozen=True)
class Interface:
    name: str
    #: With their prefix lengths, in the kernel's order: "10.0.0.5/24", "fe80::1/64".
    addresses: tuple[str, ...] = ()
    #: Up, and with a carrier.
    running: bool = True
    mtu: int | None = None
    #: Mb/s.
    speed: int | None = None


@dataclass(frozen=True)
class Interfaces(Fact, key="interfaces", machine=True):
    interfaces: tuple[Interface, ...] = ()


@dataclass(frozen=True)
class SocketChoice:
    """An interface that NCCL uses, and the one address of it that it listens on."""

    interface: Interface
    #: Without the prefix length.
    address: str

    @property
    def name(self) -> str:
        return self.interface.name


def nccl_interfaces(interfaces: Interfaces, settings: NcclSettings) -> list[SocketChoice]:
    """The interfaces that NCCL's socket network uses. The first carries its bootstrap. With none, it cannot start."""
    families = _FAMILIES.get(settings.get("NCCL_SOCKET_FAMILY") or "", (4, 6))
    offered = [
        (interface, address)
        for family in families
        for interface in interfaces.interfaces
        if interface.running or not settings.since("2.28")
        for address in map(ipaddress.ip_interface, interface.addresses)
        if address.version == family and not (family == 6 and address.ip.is_loopback)
    ]

    def named(names: str) -> list[SocketChoice]:
        wanted = NameList.parse(names)
        return [
            SocketChoice(interface, str(address.ip)) for interface, address in offered if wanted.takes(interface.name)
        ]

    asked = settings.get("NCCL_SOCKET_IFNAME") or ""
    if len(asked) > 1:
        chosen = named(asked)
    else:
        root = _root_address(settings)
        beside_root = [SocketChoice(one, str(at.ip)) for one, at in offered if root and root in at.network][:1]
        others = "^docker,lo,virbr" if settings.since("2.28") else "^docker,lo"
        chosen = named("ib") or beside_root or named(others) or named("docker") or named("lo") or named("virbr")
    first: dict[str, SocketChoice] = {}
    for choice in chosen:
        first.setdefault(choice.name, choice)
    return list(first.values())


def _root_address(settings: NcclSettings) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """The address in NCCL_COMM_ID. A host name there is not looked up."""
    try:
        return ipaddress.ip_address((settings.get("NCCL_COMM_ID") or "").rpartition(":")[0].strip("[]"))
    except ValueError:
        return None
