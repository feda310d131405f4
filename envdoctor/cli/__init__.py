"""The command line. Each command's module parses, calls and prints, and is imported only when it is needed."""

import gc
import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

#: --timeout and a report's duration count from here.
STARTED = time.monotonic()


def main(argv: Sequence[str] | None = None) -> NoReturn:
    gc.set_threshold(100_000)  # start-up makes many objects and almost no garbage
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, lambda number, frame: sys.exit(128 + number))
    try:
        sys.exit(_run(list(sys.argv[1:] if argv is None else argv)))
    finally:
        gc.freeze()  # spares the last collection, of everything


def _run(argv: list[str]) -> int:
    from envdoctor.util.clock import OutOfTime
    from envdoctor.util.errors import InputError

    try:
        from envdoctor.cli.app import build_app

        build_app(argv)(argv, prog_name="envdoctor")
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except InputError as error:
        return _complain(str(error), 2)
    except OutOfTime as error:
        return _complain(f"Inconclusive: {error}.", 3)
    except Exception as error:
        if os.environ.get("ENVDOCTOR_DEBUG"):
            import traceback

            traceback.print_exc()
        advice = "Please report it, with the traceback that ENVDOCTOR_DEBUG=1 prints."
        return _complain(f"Internal error: {type(error).__name__}: {error}. {advice}", 3)
    return 0


def _complain(message: str, exit_code: int) -> int:
    from envdoctor.cli.output import emit
    from envdoctor.util.errors import InputError
    from envdoctor.util.secrets import redact
    from envdoctor.util.text import printable

    with suppress(InputError):
        emit("envdoctor: " + "\n".join(map(printable, redact(message).split("\n"))) + "\n", None, sys.stderr)
    return exit_code
