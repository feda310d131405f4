"""Real failures of a real torchrun, on the CPU."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support.cli import clean_env, envdoctor

PYTHON = Path(os.environ.get("ENVDOCTOR_RIG", ".rig"), "cpu/bin/python").absolute()
JOB = """
import os, signal, sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
for step in range(4):
    if step == 2 and dist.get_rank() == 1:
        exec(sys.argv[1])
    dist.all_reduce(torch.ones(4))
    print(f"step {step} loss 0.5", flush=True)
dist.barrier()
dist.destroy_process_group()
os._exit(0)
"""

pytestmark = [pytest.mark.rig, pytest.mark.skipif(not PYTHON.exists(), reason="needs the CPU torch (make rig)")]


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("pass", None),
        ("{}['label']", ("python.exception", 1)),
        ("os.kill(os.getpid(), signal.SIGKILL)", ("signal.killed", 1)),
        ("os.kill(os.getpid(), signal.SIGSEGV)", ("signal.segfault", 1)),
        ("import flash_attn_9", ("python.no-module", 1)),
    ],
)
def test_the_rank_that_failed_first_is_found(tmp_path, fault, expected):
    (tmp_path / "job.py").write_text(JOB)
    launch = [PYTHON, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=3"]
    with (tmp_path / "job.log").open("w") as log:
        environment = clean_env(GLOO_SOCKET_IFNAME="lo")
        subprocess.run([*launch, "job.py", fault], cwd=tmp_path, env=environment, stdout=log, stderr=log, timeout=200)

    cause = envdoctor("explain", tmp_path / "job.log", "--format", "json").json["cause"]

    assert (cause and (cause["id"], cause["rank"])) == expected
