"""The rows by name. Each starts the engine in a process of its own."""

from importlib import import_module

from ciffnet import backend
from ciffnet.config import Config
from experiments.benchmark.timing import Row, Setup

ROWS = ("agreement", "phase1", "phase2", "phase3", "shared", "predict")
WITH_PEER = ("phase1", "predict")


def measure(name: str, setup: Setup, precision: str) -> Row:
    engine = backend.start()
    config = engine.resolve(Config().updated({"precision": precision}))
    engine.announce(config)
    # These import Keras, which must wait for the choice of the engine.
    module = import_module(f"{__package__}.{'agreement' if name == 'agreement' else 'speed'}")
    machine = {
        "engine": engine.name,
        "devices": engine.device_names,
        "precision": config.precision,
        "versions": {name: import_module(name).__version__ for name in (engine.name, "keras")},
    }
    return machine | getattr(module, name)(setup, config.precision)
