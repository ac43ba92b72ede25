"""Functional models that compose the layers, and the compound loss. They use `keras.ops` alone."""

from ciffnet.models.builders import build_ciffnet, build_single_image
from ciffnet.models.loss import compound_loss

__all__ = ["build_ciffnet", "build_single_image", "compound_loss"]
