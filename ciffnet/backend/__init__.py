"""The two engines, TensorFlow and JAX, and the choice between them. `engine.py` says what each provides.

The engine is Keras's backend. Importing this package imports neither, so that commands start quickly.
"""

import os
import sys
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from ciffnet._keras import import_keras
from ciffnet.backend import process
from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools._support.messages import logger
from tfrecords_tools._support.terminal import progress

if TYPE_CHECKING:
    from ciffnet.backend.engine import Engine

# Each engine's title and pip requirement. The key names both Keras's backend and a subpackage here.
_ENGINES = {"tensorflow": ("TensorFlow", "tensorflow"), "jax": ("JAX", "'.[jax]'")}


@cache
def load() -> str:
    """Import Keras on the chosen backend, and return the backend's name. No device is touched yet."""
    keras = sys.modules.get("keras")
    asked = keras.config.backend() if keras else os.environ.get("KERAS_BACKEND", "")
    if asked and asked not in _ENGINES:
        raise InputError(
            f"Keras's backend is {asked!r}, and ciffnet runs on {listing(_ENGINES, separator=' or ')}. Set "
            "the environment variable KERAS_BACKEND to one of these, before Keras is imported."
        )
    failures = []
    for name in [asked] if asked else _ENGINES:
        title, requirement = _ENGINES[name]
        try:
            with progress(f"Loading {title}"), process.importing_an_engine(name):
                import_module(name)
                import_keras(name)
        except ImportError as error:
            failures.append(f"{title} cannot be imported ({error}): pip install {requirement}.")
        else:
            if failures:
                logger.info(f"{failures[0]} Until then, the engine is {title}.")
            return str(name)
    raise InputError(" ".join(failures))


def start(cpu_replicas: int = 1, many_workers: bool = False) -> "Engine":
    """Return the engine with its devices. With `many_workers`, it joins the workers that TF_CONFIG names."""
    from ciffnet.backend.devices import worker_role

    return _started(cpu_replicas, many_workers and worker_role()[1] > 1)


@cache  # Both libraries let a process set up its devices once.
def _started(cpu_replicas: int, many_workers: bool) -> "Engine":
    engine: Engine = import_module(f"{__name__}.{load()}.engine").start(cpu_replicas, many_workers)
    return engine
