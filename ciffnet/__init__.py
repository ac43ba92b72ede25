"""Melanoma detection with patient context. Research software, not a medical device.

The public interface is `ciffnet.api`, `ciffnet.layers`, `ciffnet.models` and `ciffnet.baselines`,
each as far as its `__all__` goes.
"""

import os
import sys
from importlib import import_module

import wrapt

# TensorFlow reads this once, on import. oneDNN is not its default on every CPU that gains from it.
if "tensorflow" not in sys.modules:
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

# Importing the layers registers them for `keras.saving.load_model`. Keras is slow to import, so this waits
# until something else has imported it.
wrapt.register_post_import_hook(lambda keras: import_module("ciffnet.layers"), "keras")

__version__ = "0.1.0"
