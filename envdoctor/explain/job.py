"""What a log tells of the job itself: its ranks, versions, transports, and where each rank stood in its collectives."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from envdoctor.explain.lines import Line
from envdoctor.explain.phrases import Phrase, parse

#: No table grows beyond this many ranks.
_MOST = 20_000
_VERSION = r"(\d{1,4}\.\d{1,4}(?:\.\d{1,4})?)"
_VERSIONS = {
    "nccl": ("NCCL version {#}.{#}", rf"(?i)NCCL version {_VERSION}"),
    "torch": ("{PyTorch|torch} version*{#}.{#}", r"(?i)torch version[ :.]+(\d\.\d{1,3}\.\d{1,3}(?:a0)?)"),
    "driver": ("Driver Version: {#}.{#}", r"Driver Version: (\d{3}\.\d{1,4}(?:\.\d{1,4})?)"),
    "nvfuser": ("nvfuser version: {#}.{#}", rf"(?i)nvfuser version: {_VERSION}"),
}
_GROUP = re.compile(r"\[PG (?:ID )?(?:\d+ PG GUID )?(\w+)")
_GROUP_RANK = re.compile(r"[\[ ]Rank (\d{1,7})\]")


@dataclass(frozen=True)
class Wait:
    """A collective that timed out."""

    line: Line
    sequence: int
    operation: str
    #: Old releases do not give it.
    elements: str | None
    seconds: float


@dataclass(frozen=True)
class Position:
    """How far a rank had come in a process group."""

    line: Line
    enqueued: int
    completed: int


@dataclass(frozen=True)
class Exit:
    """A process in torchrun's table of failures."""

    rank: int
    host: str | None
    code: int


@dataclass
class Job:
    versions: dict[str, str] = field(default_factory=dict)
    #: The most ranks that a communicator had.
    size: int = 0
    #: The first line that shows each of P2P, SHM and NET in use.
    transports: dict[str, Line] = field(default_factory=dict)
    waits: dict[int | None, Wait] = field(default_factory=dict)
    #: By process group and rank.
    positions: dict[tuple[str, int], Position] = field(default_factory=dict)
    #: The unfinished progress bar over a data set that has run longest, with its seconds.
    preparation: tuple[Line, int] | None = None
    exits: list[Exit] = field(default_factory=list)
    _ranks: dict[tuple[str | None, int], int] = field(default_factory=dict)
    _hosts: dict[int, str] = field(default_factory=dict)
    _table_host: str | None = None
    _table_rank: int | None = None

    def rank_of(self, line: Line, or_task: bool = True) -> int | None:
        """The rank that wrote a line, or that a launcher's line is about; failing that, the launcher's task."""
        if line.rank is not None:
            return line.rank
        about = re.search(r"(?:\(pid: |by PID )(\d{1,9})", line.message)
        pid = int(about[1]) if about else line.pid or 0
        if (rank := self._ranks.get((line.host, pid), self._ranks.get((None, pid)))) is not None:
            return rank
        named = re.search(
            r"(?:local_rank:|[Pp]rocess(?: rank)?|: task) (\d{1,4})(?: \(pid| terminated| with PID|:)", line.message
        )
        return int(named[1]) if named else line.task if or_task else None

    def host_of(self, rank: int | None) -> str | None:
        return None if rank is None else self._hosts.get(rank)

    def _place(self, rank: int, host: str | None, pid: int) -> None:
        if len(self._ranks) < 2 * _MOST:
            self._ranks.setdefault((host, pid), rank)
            self._ranks.setdefault((None, pid), rank)
            if host:
                self._hosts.setdefault(rank, host)

    def _communicator(self, line: Line) -> None:
        if found := re.search(r" rank (\d{1,7}) n[rR]anks (\d{1,7})", line.message):
            size = int(found[2])
            if size >= self.size and line.pid:  # in a smaller communicator, ranks are counted anew
                self.size = size
                self._place(int(found[1]), line.host, line.pid)

    def _table(self, line: Line) -> None:
        if found := re.search(r"host\s+: (\S{1,100})", line.message):
            self._table_host = found[1]
        elif found := re.search(r"rank\s+: (\d{1,7}) \(local", line.message):
            self._table_rank = int(found[1])
        elif (
            found := re.search(r"exitcode\s+: (-?\d{1,4}) \(pid: (\d{1,9})", line.message)
        ) and self._table_rank is not None:
            self._place(self._table_rank, self._table_host, int(found[2]))
            self.exits[_MOST:] = []
            self.exits.append(Exit(self._table_rank, self._table_host, int(found[1])))

    def _transport(self, line: Line) -> None:
        if found := re.search(r" via (?:direct )?(P2P|SHM|NET|shared memory)", line.message):
            self.transports.setdefault(found[1] if found[1].isupper() else "SHM", line)

    def _wait(self, line: Line) -> None:
        found = re.search(
            r"SeqNum=(\d{1,18}), OpType=(\w+)\b(?:, NumelIn=(\d{1,20})\b)?.{0,200}?Timeout\(ms\)=(\d{1,18})",
            line.message,
        )
        if found and len(self.waits) < _MOST:
            self.waits.setdefault(
                self.rank_of(line), Wait(line, int(found[1]), found[2], found[3], int(found[4]) / 1000)
            )

    def _position(self, line: Line) -> None:
        found = re.search(
            r"enqueued (?:NCCL )?work: (-?\d{1,18}), last completed (?:NCCL )?work: (-?\d{1,18})", line.message
        )
        group, member = _GROUP.search(line.message), _GROUP_RANK.search(line.message)
        rank = int(member[1]) if member and line.rank is None else line.rank
        if found and rank is not None and len(self.positions) < _MOST:
            self.positions.setdefault((group[1] if group else "0", rank), Position(line, int(found[1]), int(found[2])))

    def _bar(self, line: Line) -> None:
        if found := re.search(r" (\d{1,18})/(\d{1,18}) \[(?:(\d{1,4}):)?(\d\d):(\d\d)<", line.message):
            done, total, hours, minutes, seconds = (int(number or 0) for number in found.groups())
            elapsed = (hours * 60 + minutes) * 60 + seconds
            if done == total:
                self.preparation = None
            elif not self.preparation or elapsed >= self.preparation[1]:
                self.preparation = line, elapsed


@dataclass(frozen=True)
class Reader:
    """Takes in the lines that match a phrase."""

    take: Callable[[Job, Line], None]
    #: After this many lines, more would tell nothing new.
    most: int = _MOST


def _version_reader(component: str, pattern: str) -> Reader:
    def take(job: Job, line: Line) -> None:
        if found := re.search(pattern, line.message):
            job.versions.setdefault(component, found[1])

    return Reader(take, most=10)


READERS: dict[Phrase, Reader] = {
    phrase: reader
    for text, reader in {
        "rank {#} nranks {#} cudaDev": Reader(Job._communicator, most=_MOST // 4),
        "{host :|rank : * (local_rank|exitcode : * (pid}": Reader(Job._table, most=1000),
        "via {P2P/|SHM/|NET/|direct shared memory}": Reader(Job._transport, most=10),
        "WorkNCCL(SeqNum=*ran for": Reader(Job._wait),
        "last enqueued {NCCL |}work:": Reader(Job._position),
        "examples/s]": Reader(Job._bar, most=2 * _MOST),
        **{text: _version_reader(component, pattern) for component, (text, pattern) in _VERSIONS.items()},
    }.items()
    for phrase in parse(text)
}
