"""Melanoma detection with patient context. Research software, not a medical device.

The public interface is `ciffnet.api`, `ciffnet.layers`, `ciffnet.models` and `ciffnet.baselines`,
each as far as its `__all__` goes.
"""

__version__ = "0.1.0"
