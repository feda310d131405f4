"""Runs envdoctor as a user does."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
#: Runs this checkout from any folder, without touching the PYTHONPATH that it examines.
ENVDOCTOR = [sys.executable, "-I", "-c", f"import sys; sys.path.insert(0, {str(ROOT)!r}); import envdoctor.__main__"]


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def findings(self, *statuses):
        return [finding for finding in self.json["findings"] if finding["status"] in statuses]

    @property
    def alarms(self):
        return self.findings("warn", "fail")


def clean_env(**extra):
    """An environment that owes nothing to the developer's."""
    return {"PATH": "/usr/bin:/bin", "HOME": "/nonexistent", "LANG": "C.UTF-8", "ENVDOCTOR_DEBUG": "1"} | {
        name: os.fspath(value) for name, value in extra.items()
    }


def envdoctor(*args, env=None, stdin="", cwd=None, timeout=240):
    argv = [*ENVDOCTOR, *map(str, args)]
    done = subprocess.run(
        argv, env=clean_env(**env or {}), input=stdin, cwd=cwd, capture_output=True, text=True, timeout=timeout
    )
    assert "Traceback (most recent call last)" not in done.stderr, done.stderr
    return Result(done.returncode, done.stdout, done.stderr)
