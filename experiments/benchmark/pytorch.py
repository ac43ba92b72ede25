"""Races that tuned PyTorch joins from a process of its own, which sleeps between its turns."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

from joblib import cpu_count

from experiments.benchmark.timing import Row, Setup, Work, race, ratio
from tfrecords_tools._support.errors import InputError, RunError
from tfrecords_tools._support.messages import logger

# With these, glibc keeps large buffers for the next step and does not hand them back to the kernel.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def find_interpreter(given: str | None, backbone: str) -> str | None:
    """The Python that runs the PyTorch baseline, or None, with a note, where there is no such baseline."""
    if given and (
        not shutil.which(given)
        or subprocess.run([given, "-c", "import torch, timm"], capture_output=True).returncode
    ):
        raise InputError(f"--pytorch {given}: not a Python that can import torch and timm. Install both.")
    if not re.fullmatch(r"efficientnet-b\d", backbone):
        logger.info("The ratios against PyTorch are left out: they need --backbone efficientnet-b0 to -b7.")
    elif given or (find_spec("torch") and find_spec("timm")):
        return given or sys.executable
    else:
        logger.info(
            "The ratios against PyTorch are left out: install torch and timm, or give --pytorch PYTHON."
        )
    return None


def race_with_pytorch(
    makers: Mapping[str, Callable[[], Work]], setup: Setup, job: str, batch: int, images: int
) -> Row:
    """As `race`, with one more contender, `pytorch`, if the setup has an interpreter for it."""
    if not setup.pytorch:
        return race(makers, setup.repeats)
    worker, model = Path(__file__).with_name("pytorch_worker.py"), setup.backbone.replace("-", "_")
    command = [
        str(part) for part in (setup.pytorch, worker, job, model, setup.size, batch, images, cpu_count())
    ]
    reported: Row = {}

    def start() -> Work:
        pipe = subprocess.PIPE
        process = stack.enter_context(
            subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0, env=os.environ | ALLOCATOR)
        )

        def work() -> float:
            assert process.stdin and process.stdout
            process.stdin.write(b"\n")
            if not (line := process.stdout.readline()):
                raise RunError(f"The PyTorch baseline ended with status {process.wait()}.")
            reported.update(json.loads(line))
            return reported["images"]

        return work

    with ExitStack() as stack:  # Leaving it closes the worker's input, which ends the worker.
        return race({**makers, "pytorch": start}, setup.repeats) | {"pytorch": reported}


def against_pytorch(row: Row, name: str, contender: str) -> dict[str, dict[str, float]]:
    """The ratio `NAME_pytorch`, if PyTorch ran."""
    return {f"{name}_pytorch": ratio(row, contender, "pytorch")} if "pytorch" in row else {}
