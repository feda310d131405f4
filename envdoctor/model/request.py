"""What the user asked for."""

from dataclasses import dataclass, field
from pathlib import Path

from envdoctor.model.fact import Level
from envdoctor.model.finding import Status
from envdoctor.model.policy import Policy
from envdoctor.util.clock import Deadline


@dataclass(frozen=True)
class Request:
    """The options that commands share. The help of each is in `cli.options`."""

    level: Level = Level.STANDARD
    python: str | None = None
    only: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    fail_on: Status = Status.FAIL
    deadline: Deadline = field(default_factory=Deadline)
    policy: Policy = field(default_factory=Policy)
    baseline: str | None = None
    driver: str | None = None
    gpu: str | None = None
    images_dirs: tuple[Path, ...] = ()
    nccl_tests: Path | None = None
    platform: str | None = None
    plain_http: bool = False

    @property
    def what_if(self) -> bool:
        """Whether the target is judged for another machine than this one."""
        return self.driver is not None or self.gpu is not None
