"""What the container, or the session, allows a job."""

from dataclasses import dataclass

from envdoctor.model.fact import Fact

__all__ = ["Container", "Limit", "SharedMemory"]


@dataclass(frozen=True)
class Limit:
    """A resource limit. None is no limit."""

    soft: int | None = None
    hard: int | None = None


@dataclass(frozen=True)
class SharedMemory:
    #: Bytes. None for a mount without a limit.
    size: int | None
    free: int | None
    writable: bool = True


@dataclass(frozen=True)
class Container(Fact, key="container", machine=True):
    #: None if there is no /dev/shm.
    shm: SharedMemory | None = None
    memlock: Limit = Limit()
    #: The process has CAP_IPC_LOCK on the host, which lifts that limit.
    may_lock: bool = False
    open_files: Limit = Limit()
    stack: Limit = Limit()
    #: The name of the errno that get_mempolicy gives, if it fails.
    numa_error: str | None = None
    #: Ranks on this node, where the launcher's variables tell.
    ranks: int | None = None
    #: Nodes in the job, likewise.
    nodes: int | None = None
    #: NVIDIA's device nodes that exist and that this user may not read and write.
    denied_nodes: tuple[str, ...] = ()
    #: The nodes in /dev/nvidia-caps-imex-channels.
    imex_channels: tuple[str, ...] = ()
