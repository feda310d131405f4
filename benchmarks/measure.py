"""Times whole commands, and prints each figure beside its target."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

#: Where `make rig` puts the real wheels, and where benchmarks make their inputs.
RIG = Path(os.environ.get("ENVDOCTOR_RIG", ".rig")).resolve()
ENVDOCTOR = [sys.executable, "-m", "envdoctor"]

Command = Sequence[str | Path]


@dataclass(frozen=True)
class Cost:
    seconds: float
    #: The peak resident size of the largest process.
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.megabytes:.0f} MB"


def once(command: Command, exits: Sequence[int] = (0,), env: Mapping[str, str] | None = None) -> Cost:
    start = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=env)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode not in exits:
        sys.exit(f"{' '.join(map(str, command))} exited with {child.returncode}")
    return Cost(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6)


def side_by_side(*runs: Callable[[], Cost], rounds: int = 5) -> list[Cost]:
    """The median time and the peak memory of each. They take turns, so that a busy spell costs all alike."""
    results = [[run() for run in runs] for _ in range(rounds)]
    return [
        Cost(statistics.median(cost.seconds for cost in costs), max(cost.megabytes for cost in costs))
        for costs in zip(*results, strict=True)
    ]


def at_most(label: str, value: float, target: float, unit: str = "x") -> bool:
    print(f"{'met   ' if value <= target else 'MISSED'}  {label}: {value:.3g} {unit} (target {target:g} {unit})")
    return value <= target
