"""What one command costs, in a process of its own."""

import os
import subprocess
import sys
import time
from typing import NamedTuple

from tfrecords_tools._support.errors import RunError


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float  # Other work on the machine changes these less.
    peak_gb: float


def cost_of(*arguments: object) -> Cost:
    """Run `ciffnet` with these arguments."""
    started = time.monotonic()
    process = subprocess.Popen(
        [sys.executable, "-m", "ciffnet", *map(str, arguments)], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RunError(f"`ciffnet {arguments[0]}` failed.")
    return Cost(time.monotonic() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9)
