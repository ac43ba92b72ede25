"""PyTorch's compiled step, in a process of its own, which sleeps between its turns."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ciffnet.config import Config
from tfrecords_tools._support.errors import RunError


class Peer:
    """`facts` holds what it last reported: its device, versions, time to start and peak memory."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._process = process
        self.facts: dict[str, Any] = {}

    def take(self, steps: int) -> None:
        assert self._process.stdin and self._process.stdout
        try:
            self._process.stdin.write(f"{steps}\n".encode())
            self.facts = json.loads(self._process.stdout.readline())
        except (BrokenPipeError, ValueError):
            raise RunError(
                f"PyTorch ended with status {self._process.wait()}. Its message is above."
            ) from None


@contextmanager
def started(python: str | None, job: str, config: Config) -> Iterator[Peer | None]:
    """It compiles while the caller does. Without an interpreter there is no peer. The config is resolved."""
    if not python:
        yield None
        return
    model = config.backbone.replace("-", "_")
    worker = Path(__file__).with_name("peer_worker.py")
    command = list(map(str, (python, worker, job, model, config.size, config.batch_size, config.precision)))
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            yield Peer(process)
        finally:
            process.terminate()
