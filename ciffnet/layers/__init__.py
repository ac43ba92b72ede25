"""CIFF-Net's modules under the paper's names, two comparators, and helpers. All use `keras.ops` alone."""

from ciffnet._keras import import_keras

import_keras()

from ciffnet.layers import reorder  # noqa: F401 (Saved models hold this layer too.)
from ciffnet.layers.bff import BFF
from ciffnet.layers.bfu import BFU
from ciffnet.layers.cbam import CBAM
from ciffnet.layers.ccff import CCFF
from ciffnet.layers.cff import CFF
from ciffnet.layers.contrast import Contrast
from ciffnet.layers.gain import Gain
from ciffnet.layers.gather_context import GatherContext
from ciffnet.layers.input_scaling import InputScaling
from ciffnet.layers.mksa import MKSA
from ciffnet.layers.patch_grid import PatchGrid
from ciffnet.layers.sa import SA
from ciffnet.layers.se import SE
from ciffnet.layers.standardise import Standardise
from ciffnet.layers.summarise import Summarise
from ciffnet.layers.zoom import Zoom

__all__ = [
    "BFF", "BFU", "CBAM", "CCFF", "CFF", "MKSA", "SA", "SE",
    "Contrast", "Gain", "GatherContext", "InputScaling", "PatchGrid", "Standardise", "Summarise", "Zoom",
]  # fmt: skip
