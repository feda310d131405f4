"""Whether two programs' spellings of a version can mean one build."""

import re

from envdoctor.model.versions import numbers, same_release


def same_build(one: str, other: str) -> bool:
    """True for `2.5.0` and `2.5.0+cu124`, or for a short and a long commit. False for two nightlies."""
    if not numbers(one) or not numbers(other):
        return one == other
    vague, exact = sorted((one, other), key=lambda version: (len(numbers(version)), len(version)))
    same_stage = _stage(vague) == _stage(exact) or (not _stage(vague) and len(numbers(vague)) < len(numbers(exact)))
    shorter, longer = sorted((_local(one), _local(other)), key=len)
    return same_release(one, other) and same_stage and longer.startswith(shorter)


def _stage(version: str) -> str:
    """`a0`, `rc1`, `dev20240705` or `post1`. A Debian revision is none."""
    return re.sub(r"^v?[\d.]*(-\d+$)?", "", version.lower().partition("+")[0])


def _local(version: str) -> str:
    """What follows the plus, without the zeros that pip drops: it writes `nv25.03` as `nv25.3`."""
    return re.sub(r"(?<=\.)0+(?=\d)", "", version.lower().partition("+")[2])
