"""Melanoma detection with patient context. Research software, not a medical device.

The public interface is `ciffnet.api`, `ciffnet.layers`, `ciffnet.models` and `ciffnet.baselines`,
each as far as its `__all__` goes.
"""

import os
import sys
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec

import wrapt

# TensorFlow reads this once, on import. oneDNN is not its default on every CPU that gains from it.
if "tensorflow" not in sys.modules:
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

# Keras would otherwise look for TensorFlow, and fail, when a program imports `ciffnet.models` first.
with suppress(ImportError, ValueError):
    if not find_spec("tensorflow") and find_spec("jax"):
        os.environ.setdefault("KERAS_BACKEND", "jax")

# Importing the layers registers them for `keras.saving.load_model`. Keras is slow to import, so this waits
# until something else has imported it.
wrapt.register_post_import_hook(lambda keras: import_module("ciffnet.layers"), "keras")

__version__ = "0.4.0"
