"""Starts jobs: on the Slurm rig, or as plain processes that are told their ranks."""

import os
import shutil
import socket
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from tests.support.cli import ENVDOCTOR, ROOT, Result, clean_env

CPU = Path(os.environ.get("ENVDOCTOR_RIG", ROOT / ".rig")).resolve() / "cpu"
PREFLIGHT = [*ENVDOCTOR, "preflight"]
#: The PATH of a job: python3 and torchrun are those of the CPU build of torch.
PATH = f"{CPU}/bin:/usr/bin:/bin:/usr/sbin:/sbin"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def why_no_slurm():
    missing = [tool for tool in ("slurmctld", "slurmd", "srun", "munged", "ip") if not shutil.which(tool, path=PATH)]
    return "the Slurm rig needs root" if os.geteuid() else f"{missing[0]} is not installed" if missing else None


@dataclass
class Slurm:
    """Four nodes, n1 to n4, of slurm-rig.sh."""

    folder: Path

    def argv(self, *words):
        return ["env", f"SLURM_RIG_DIR={self.folder}", ROOT / "tests/support/slurm-rig.sh", *map(str, words)]

    def __call__(self, *words, **env):
        return finish(start(self.argv(*words), **env))

    def __enter__(self):
        up = self("up", 4)
        assert up.code == 0, up.err
        return self

    def __exit__(self, *error):
        self("down")

    def processes(self):
        """The Python processes of the rig. It is one PID namespace, so none can hide."""
        listing = self("run", "ps", "-eo", "stat,args").out
        return [line for line in listing.splitlines() if "python" in line and not line.startswith("Z")]


def start(argv, cwd=None, **env):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(argv, env=clean_env(**{"PATH": PATH, **env}), cwd=cwd, text=True, **pipes)


def finish(process):
    try:
        out, err = process.communicate(timeout=240)
    finally:
        process.kill()
    return Result(process.returncode, out, err)


def run_tasks(options, tasks, per_node=1, **common):
    """One process for each mapping of variables in `tasks`, told its rank as torch's env:// would be."""
    job = {"WORLD_SIZE": str(len(tasks)), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), **common}
    argv = [*PREFLIGHT, "--format", "json", *map(str, options)]
    started = [
        start(argv, **{**job, "RANK": str(rank), "LOCAL_RANK": str(rank % per_node), **own})
        for rank, own in enumerate(tasks)
    ]
    return [finish(process) for process in started]


def failures(result):
    return {(finding["id"], *finding["nodes"]) for finding in result.findings("fail")}


def wait_for(condition, seconds=60):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "it did not happen in time"
        time.sleep(0.1)
