"""The rows by name. Each runs in a process of its own, so that its peak memory is its own."""

from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from multiprocessing import get_context

from ciffnet import backend
from experiments.benchmark.timing import Row, Setup

_WITH_AN_ENGINE = ("phase1", "phase2", "phase3", "predict", "check", "input", "loader", "options")
ROWS = (*_WITH_AN_ENGINE, "prepare", "commands", "mil")
ON_EITHER_ENGINE = ("phase1", "predict", "check", "loader", "prepare", "commands", "mil")
COMMAND_ROWS = ("one_patient", "first_batch", "submission")  # on request
MEMORY_ROWS = tuple(f"{recipe}_phase{n}" for recipe in ("default", "b5") for n in (1, 2, 3))  # on request


def in_own_process(name: str, setup: Setup) -> Row:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_measure, name, setup).result()


def _measure(name: str, setup: Setup) -> Row:
    if name in (*_WITH_AN_ENGINE, *MEMORY_ROWS):
        backend.start()
    if name in COMMAND_ROWS:
        return getattr(import_module(f"{__package__}.command_rows"), name)(setup)
    if name in MEMORY_ROWS:
        return import_module(f"{__package__}.memory_rows").measure(name, setup)
    module = import_module(f"{__package__}.{'model' if name in _WITH_AN_ENGINE else 'other'}_rows")
    return getattr(module, name)(setup)
