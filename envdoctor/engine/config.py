"""Reads --config."""

from pathlib import Path

from envdoctor.model.codec import structure
from envdoctor.model.policy import Policy
from envdoctor.util.errors import InputError
from envdoctor.util.files import read_toml


def read_policy(path: Path) -> Policy:
    policy = structure(read_toml(path), Policy, path, strict=True)
    for waiver in policy.waive:
        if not waiver.reason.strip():
            raise InputError(f"{path}: the waiver of {waiver.id} needs a reason.")
    for section in ("expect", "bandwidth"):
        for name, value in vars(getattr(policy, section)).items():
            if isinstance(value, int | float) and not value >= 0:
                raise InputError(f"{path}: {section}.{name} must be 0 or more.")
    return policy
