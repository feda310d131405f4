"""Fixes that can be pasted into a shell. Every value is quoted."""

import shlex
from collections.abc import Iterable


def command(*words: str) -> str:
    return shlex.join(words)


def export(name: str, value: str) -> str:
    return f"export {shlex.quote(name)}={shlex.quote(value)}"


def unset(*names: str) -> str:
    return command("unset", *names)


def prepend_to_path(name: str, folder: str) -> str:
    """Put `folder` first in a list such as LD_LIBRARY_PATH."""
    return f'{export(name, folder)}"${{{name}:+:${name}}}"'


def set_path(name: str, entries: Iterable[str]) -> str:
    """Give a list such as LD_LIBRARY_PATH exactly these entries, or unset it if there are none."""
    value = ":".join(entries)
    return export(name, value) if value else unset(name)


def commented(fix: str, *remarks: str) -> str:
    """A command followed by remarks that a shell ignores."""
    return "\n".join([fix, *(f"# {line}" for remark in remarks for line in remark.splitlines())])
