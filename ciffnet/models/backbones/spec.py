"""What a run stores about its backbone, and the input scalings that it may hold."""

import importlib
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from pydantic import BaseModel

from ciffnet.config import FEATURES
from tfrecords_tools._support.errors import InputError
from tfrecords_tools.records.schema import order_by_name

IMAGENET_MEAN, IMAGENET_DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def normalising(mean: Any, deviation: Any) -> dict[str, Any]:
    """The arguments of `InputScaling` for a mean and a deviation that are given on a 0-1 scale."""
    mean, deviation = np.broadcast_to(mean, 3), np.broadcast_to(deviation, 3)
    return {"scale": (1 / (255 * deviation)).tolist(), "offset": (-mean / deviation).tolist()}


TORCH = normalising(IMAGENET_MEAN, IMAGENET_DEVIATION)
UNSCALED = {"scale": [1.0] * 3, "offset": [0.0] * 3}
CAFFE = {"scale": [1.0] * 3, "offset": [-103.939, -116.779, -123.68], "bgr": True}


class BackboneSpec(BaseModel):
    """Plain data from which a backbone is rebuilt, with no download and no code."""

    name: str
    size: int
    scaling: dict[str, Any]
    # Only up to format version 2, where such weights have the `efficientnet` package's names.
    noisy_student: bool = False
    revision: str = ""  # the commit on Hugging Face that the weights came from
    timm_architecture: str = ""
    hub_class: str = ""
    hub_config: dict[str, Any] = {}
    custom: dict[str, Any] = {}  # a user's own model, as Keras serialises it
    map_shape: tuple[int, ...] = ()
    # With depths, the backbone gives one flat vector: `pooled` values, and the last map if it `keeps_map`.
    depths: int = 0
    pooling: tuple[str, ...] = ()
    pooled: int = 0
    keeps_map: bool = True
    beside: list["BackboneSpec"] = []  # more backbones, whose pooled values follow its own
    order: tuple[int, ...] = ()  # sorts the features by name, and is empty if they are sorted already
    is_table_only: bool = False  # The records have no features, and a single 0 stands in for them.

    @classmethod
    def of_features(cls, count: int, names: Sequence[str]) -> Self:
        """Describe records that hold this many features, or a table alone, and so need no backbone."""
        shape, order = (count or 1,), order_by_name(names)
        return cls(name=FEATURES, size=0, scaling={}, map_shape=shape, order=order, is_table_only=not count)

    @property
    def takes_features(self) -> bool:
        """Whether there is no backbone, and the records' own vectors take the place of its maps."""
        return self.name == FEATURES

    @property
    def output_shape(self) -> tuple[int, ...]:
        if not self.depths:
            return self.map_shape
        return (self.pooled + math.prod(self.map_shape),) if self.keeps_map else (self.pooled,)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.map_shape if self.takes_features else (self.size, self.size, 3)


def import_extra(module: str, extra: str) -> Any:
    """Import a package that only some backbones need."""
    with explaining_imports(extra):
        return importlib.import_module(module)


@contextmanager
def explaining_imports(extra: str) -> Iterator[None]:
    """Say what to install when a package of `extra`, or one that it needs, cannot be imported."""
    try:
        yield
    except ImportError as error:
        reason = str(error).strip().partition("\n")[0]
        if "tensorflow" not in f"{error.name} {reason}".lower():
            raise InputError(
                f"This backbone needs the {extra} extra: pip install '.[{extra}]' ({reason})."
            ) from None
        hint = "pip install tensorflow"
        if extra == "hub":
            hint += " tensorflow-text, or pip install 'keras-hub>=0.32', which needs neither for images"
        raise InputError(f"This backbone cannot load without TensorFlow: {hint} ({reason}).") from None
