"""Settings as facts, and the shell that their fixes are pasted into."""

import subprocess

from envdoctor.api import Environment, NcclSettings, Setting, Status


def nccl(version="2.28.9", **values):
    return NcclSettings(
        tuple(Setting(name, value) for name, value in values.items() if name[:5] == "NCCL_"), nccl=version
    )


def given(version="2.28.9", **values):
    """The two facts that hold an environment."""
    return nccl(version, **values), Environment(values)


def alarms(findings):
    return [finding for finding in findings if finding.status in (Status.WARN, Status.FAIL)]


def pasted(fix, env):
    """The environment after `fix` has run in a shell."""
    done = subprocess.run(
        ["/bin/sh", "-ec", f"{fix}\n/usr/bin/env -0"], env=env, capture_output=True, text=True, check=True
    )
    after = dict(entry.split("=", 1) for entry in done.stdout.split("\0") if entry)
    return {name: value for name, value in after.items() if name not in ("PWD", "SHLVL", "_")}
