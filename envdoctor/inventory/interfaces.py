"""The machine's IP interfaces, from the call that NCCL lists them with."""

import ipaddress
import os
from collections.abc import Iterator

from envdoctor.model.fact import Unavailable
from envdoctor.model.facts import Interface, Interfaces
from envdoctor.model.wiring import collector
from envdoctor.sources.filesystem import Target

IFF_RUNNING = 0x40
#: For AF_INET and AF_INET6: where the address lies in a sockaddr, and its length.
_ADDRESS_AT = {2: (4, 4), 10: (8, 16)}


@collector
def interfaces(target: Target) -> Interfaces:
    addresses: dict[str, list[str]] = {}
    running = set()
    for name, flags, address in _getifaddrs():
        addresses.setdefault(name, []).extend([address] if address else [])
        if flags & IFF_RUNNING:
            running.add(name)

    def number(name: str, attribute: str) -> int | None:
        text = (target.fs.text(f"/sys/class/net/{name}/{attribute}") or "").strip()
        return int(text) if text.isdecimal() else None

    return Interfaces(
        tuple(
            Interface(name, tuple(own), name in running, number(name, "mtu"), number(name, "speed"))
            if own
            else Interface(name, running=name in running)
            for name, own in addresses.items()
        )
    )


def _getifaddrs() -> Iterator[tuple[str, int, str | None]]:
    """Each entry's name, flags and IP address."""
    import ctypes

    class Entry(ctypes.Structure):
        _fields_ = (
            ("next", ctypes.c_void_p),
            ("name", ctypes.c_char_p),
            ("flags", ctypes.c_uint),
            ("address", ctypes.c_void_p),
            ("netmask", ctypes.c_void_p),
        )

    libc, head = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(head)):
        raise Unavailable(f"the interfaces cannot be listed ({os.strerror(ctypes.get_errno())})")
    try:
        at = head.value
        while at:
            entry, address = Entry.from_address(at), None
            if (
                entry.address
                and entry.netmask
                and (place := _ADDRESS_AT.get(ctypes.c_ushort.from_address(entry.address).value))
            ):
                packed, mask = (
                    ctypes.string_at(start + place[0], place[1]) for start in (entry.address, entry.netmask)
                )
                address = f"{ipaddress.ip_address(packed)}/{int.from_bytes(mask, 'big').bit_count()}"
            yield entry.name.decode(errors="replace"), entry.flags, address
            at = entry.next
    finally:
        libc.freeifaddrs(head)
