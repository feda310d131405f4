"""RDMA hardware, and the libraries that drive it."""

from dataclasses import dataclass

from envdoctor.model.fact import Fact, Level
from envdoctor.model.facts.libraries import LinkProblem
from envdoctor.model.step import Step

__all__ = ["Gid", "Provider", "Rdma", "RdmaDevice", "RdmaPort", "Verbs", "VerbsDevice", "VerbsLibrary"]


@dataclass(frozen=True)
class Gid:
    index: int
    #: In IPv6's notation: "::ffff:10.0.0.5" or "fe80::1".
    address: str
    #: The RoCE version, 1 or 2. None where sysfs does not tell.
    version: int | None = None
    interface: str | None = None


@dataclass(frozen=True)
class RdmaPort:
    device: str
    number: int
    #: "ACTIVE", "DOWN", "INIT", ...
    state: str
    #: "LinkUp", "Polling", "Disabled", ...
    physical_state: str = ""
    #: "InfiniBand" or "Ethernet". EFA has neither.
    link_layer: str = ""
    #: Gb/s.
    rate: float | None = None
    #: The filled entries of an active Ethernet port's table.
    gids: tuple[Gid, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.device}:{self.number}"

    @property
    def active(self) -> bool:
        return self.state == "ACTIVE"


@dataclass(frozen=True)
class RdmaDevice:
    name: str
    pci: str | None = None
    #: The kernel module: "mlx5_core", "efa", ...
    driver: str | None = None
    firmware: str | None = None
    #: "/dev/infiniband/uverbs0". None if the kernel offers none, as without the module ib_uverbs.
    node: str | None = None
    #: Whether that node exists here.
    has_node: bool = False
    ports: tuple[RdmaPort, ...] = ()

    @property
    def efa(self) -> bool:
        return self.driver == "efa"


@dataclass(frozen=True)
class Rdma(Fact, key="rdma", machine=True):
    """What sysfs shows. That alone does not make a device usable."""

    devices: tuple[RdmaDevice, ...] = ()
    #: The file by which NCCL knows that a peer-memory module is loaded.
    peer_memory: str | None = None

    @property
    def ports(self) -> list[RdmaPort]:
        return [port for device in self.devices for port in device.ports]


@dataclass(frozen=True)
class Provider:
    """One of libibverbs' drivers, as its configuration names it."""

    name: str
    #: The file that libibverbs asks for: "libmlx5-rdmav34.so".
    file: str
    #: None if it is not found. Providers are looked for only where there is hardware for them.
    path: str | None = None
    problems: tuple[LinkProblem, ...] = ()
    #: Files of the same provider for other releases of libibverbs.
    others: tuple[str, ...] = ()


@dataclass(frozen=True)
class VerbsLibrary(Fact, key="verbs-library"):
    """The libibverbs that NCCL will open."""

    #: None if there is none.
    path: str | None = None
    real_path: str | None = None
    problems: tuple[LinkProblem, ...] = ()
    #: Functions that NCCL requires and that it lacks.
    missing: tuple[str, ...] = ()
    #: It has ibv_reg_dmabuf_mr.
    dma_buf: bool = False
    #: The names in /etc/libibverbs.d and RDMAV_DRIVERS. None for a library that is not known to load providers.
    configured: tuple[str, ...] | None = None
    providers: tuple[Provider, ...] = ()


@dataclass(frozen=True)
class VerbsDevice:
    name: str
    #: Opening it, and registering memory with it.
    step: Step
    #: The call that failed, and its errno's name.
    call: str | None = None
    error: str | None = None
    #: Whether it takes DMA-BUF registrations.
    dma_buf: bool | None = None


@dataclass(frozen=True)
class Verbs(Fact, key="verbs", level=Level.QUICK):
    """What libibverbs did in a process with the job's environment."""

    #: Loading the library and listing its devices.
    start: Step
    devices: tuple[VerbsDevice, ...] = ()
    #: Its own warnings.
    warnings: tuple[str, ...] = ()
