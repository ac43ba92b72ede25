"""Ending a command on Ctrl-C or SIGTERM, wherever the signal lands."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

GRACE_SECONDS = 5.0
_left_behind = ContextVar(
    "left_behind", default="What was finished is kept; the same command continues from there."
)


def writes_nothing() -> None:
    """Say so, if the command in hand is stopped."""
    _left_behind.set("Nothing was written.")


@contextmanager
def stoppable() -> Iterator[None]:
    """After either signal the process exits with 128 plus its number, within the grace period.

    The handler raises, so that drafts and worker processes are cleared away. But it raises between any two
    bytecodes: TensorFlow may turn the exception into a SystemError, a weakref callback may swallow it, and a
    lock may stay held. So the status does not rest on it, and a timer ends a process that is still there.
    That is as safe as a kill, which everything stored survives.
    """
    status = 0

    def stop(number: int, frame: Any) -> NoReturn:
        nonlocal status
        status = 128 + number
        deadline = threading.Timer(GRACE_SECONDS, os._exit, [status])
        deadline.daemon = True
        deadline.start()
        sys.unraisablehook = lambda swallowed: None
        os.write(2, f"\nStopped. {_left_behind.get()}\n".encode())
        raise SystemExit(status)

    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        if status:
            sys.exit(status)
