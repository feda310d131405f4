"""What happened when data was moved between GPUs and between processes."""

from dataclasses import dataclass

from envdoctor.model.fact import Fact, Level

__all__ = ["Allreduce"]


@dataclass(frozen=True)
class Allreduce(Fact, key="allreduce", level=Level.STANDARD):
    """An allreduce between processes, with the job's own NCCL and settings."""

    passed: bool
    #: What ncclGetVersion answered.
    version: str | None = None
    #: The name in NCCL's line "Using network %s".
    network: str | None = None
    #: The first rank's log lines on plugins and networks (NET/, TUNER/, PROFILER/, ENV/Plugin), without the prefix.
    network_log: tuple[str, ...] = ()
