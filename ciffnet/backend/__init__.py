"""The two engines, which are the only code that imports TensorFlow or JAX, and the choice between them.

The engine is Keras's backend. Importing this module imports neither, so that commands start quickly.
"""

import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools._support.messages import logger

if TYPE_CHECKING:
    from ciffnet.backend.base import Engine


class Entry(NamedTuple):
    title: str
    requirement: str  # what pip must install


# Each name is that of Keras's backend, of its library, and of a package here whose `engine` has `start`.
REGISTRY = {"tensorflow": Entry("TensorFlow", "tensorflow"), "jax": Entry("JAX", "'.[jax]'")}


@cache
def load() -> str:
    """Import Keras on the chosen backend, and return the backend's name. No device is touched yet."""
    if "keras" in sys.modules:
        asked = sys.modules["keras"].config.backend()
    else:
        asked = os.environ.get("KERAS_BACKEND", "")
    if asked and asked not in REGISTRY:
        raise InputError(
            f"Keras's backend is {asked!r}, and ciffnet runs on {listing(REGISTRY, separator=' or ')}. Set "
            "the environment variable KERAS_BACKEND to one of these, before Keras is imported."
        )
    failures = []
    for name in [asked] if asked else REGISTRY:
        try:
            with _quietly():
                import_module(name)
                os.environ["KERAS_BACKEND"] = name
                import_module("keras")
        except ImportError as error:
            entry = REGISTRY[name]
            failures.append(f"{entry.title} cannot be imported ({error}): pip install {entry.requirement}.")
        else:
            if failures:
                logger.info(f"{failures[0]} Until then, the engine is {REGISTRY[name].title}.")
            return str(name)
    raise InputError(" ".join(failures))


def start(cpu_replicas: int = 1, many_workers: bool = False) -> "Engine":
    """The engine with its devices. With `many_workers`, it joins the workers that TF_CONFIG names."""
    from ciffnet.backend.devices import worker_role

    return _started(cpu_replicas, many_workers and worker_role()[1] > 1)


@cache  # Both libraries let a process set up its devices once.
def _started(cpu_replicas: int, many_workers: bool) -> "Engine":
    engine: Engine = import_module(f"{__name__}.{load()}.engine").start(cpu_replicas, many_workers)
    return engine


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide TensorFlow's start-up notices, some of which no log level silences.

    Keras imports TensorFlow under JAX too, if it is installed. Each engine gives its own warnings about
    devices, with their cures.
    """
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    screen = os.dup(2)
    gc.disable()
    try:
        with open(os.devnull, "w") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        os.dup2(screen, 2)
        os.close(screen)
        # The libraries' own objects never die. Left among the others, they slow every collection down.
        gc.freeze()
        gc.enable()
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
