"""Importing Keras on an engine that is installed, without a lasting change to the environment."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec


def import_keras(engine: str | None = None) -> None:
    """Import Keras, unless it has been imported.

    Args:
        engine: The backend for Keras to use. By default Keras chooses, unless only JAX is installed.
    """
    if "keras" in sys.modules:
        return
    if "KERAS_BACKEND" in os.environ or not (engine := engine or _only_engine()):
        import_module("keras")
        return
    os.environ["KERAS_BACKEND"] = engine  # Keras reads this once, while it is being imported.
    try:
        import_module("keras")
    finally:
        del os.environ["KERAS_BACKEND"]


def _only_engine() -> str | None:
    """Keras would look for TensorFlow even where it is absent, and fail."""
    has_tensorflow = sys.modules.get("tensorflow") or find_spec("tensorflow")
    return "jax" if not has_tensorflow and find_spec("jax") else None
