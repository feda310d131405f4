"""The child's side of a `Team`."""

from __future__ import annotations

from . import receive, send, step


def serve(member: object) -> None:
    """Run each method that the team names as a step, and answer with its result. The first that fails is the last."""
    for name, arguments in iter(receive, None):
        with step(name) as result:
            answer = getattr(member, name)(*arguments)
        if not result.passed:
            return
        send([answer])
