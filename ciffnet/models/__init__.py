"""Functional models that compose the layers, and the compound loss. Start reading at `ciffnet.py`."""

from ciffnet._keras import import_keras

import_keras()

from ciffnet.models.builders import build_ciffnet, build_single_image
from ciffnet.models.losses import CompoundLoss, compound_loss

__all__ = ["CompoundLoss", "build_ciffnet", "build_single_image", "compound_loss"]
