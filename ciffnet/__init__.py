"""Melanoma detection with patient context. Research software, not a medical device.

The public interface is `ciffnet.api`, `ciffnet.layers`, `ciffnet.models` and `ciffnet.baselines`,
each as far as its `__all__` goes.
"""

from importlib import import_module

import wrapt

# Importing the layers and models registers their classes for `keras.saving.load_model`. Keras is slow to
# import, so this waits until something else has imported it.
wrapt.register_post_import_hook(lambda _: import_module("ciffnet.layers"), "keras")
wrapt.register_post_import_hook(lambda _: import_module("ciffnet.models"), "ciffnet.layers")

__version__ = "0.4.0"
