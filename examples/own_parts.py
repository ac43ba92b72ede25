"""Train CIFF-Net with your own backbone and fusion layer, and ask whether context helps.

    python examples/own_parts.py [FOLDER]

It runs on generated patients, so its figures say nothing about skin. To score with the run afterwards:

    ciffnet predict --run FOLDER/run --records FOLDER/records --plugin examples/own_parts.py
"""

import logging
import sys
from pathlib import Path
from typing import Any

import keras
from keras import layers, ops

from ciffnet import api
from ciffnet.data.synthetic import generate


def small_cnn() -> keras.Model:
    """A backbone maps images in 0-255 RGB to a feature map."""
    return keras.Sequential(
        [
            keras.Input((None, None, 3)),
            layers.Rescaling(1 / 127.5, offset=-1),
            layers.Conv2D(16, 3, strides=2, padding="same", activation="relu"),
            layers.Conv2D(32, 3, strides=2, padding="same", activation="relu"),
        ]
    )


@keras.saving.register_keras_serializable("examples")
class DistanceFromSiblings(keras.Layer):
    """A fusion layer takes the place of CFF and CCFF. This one compares a lesion with its siblings' mean."""

    def __init__(self, units: int = 32, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units, self.dense = units, layers.Dense(units, "relu")

    def build(self, primary_shape: tuple[int, ...]) -> None:
        self.dense.build(primary_shape)

    def call(self, primary: Any, context: Any, present: Any) -> tuple[Any, Any]:
        """Map (P, width), (P, slots, width) and (P, slots) to (P, units), and to each sibling's weight."""
        siblings = ops.sum(present, axis=1, keepdims=True)
        weights = present / ops.maximum(siblings, 1)  # A lesion may have no siblings.
        mean = ops.sum(context * weights[..., None], axis=1)
        return self.dense(ops.abs(primary - mean)) * ops.minimum(siblings, 1), weights

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"units": self.units}


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/own-parts")
    table = generate(folder / "data", patients=150)
    records = api.prepare(folder / "data/images", table, folder / "records", size=32, folds=2)

    keras.utils.set_random_seed(0)  # The run starts from the backbone's weights as they are.
    run = api.train(
        records.path,
        folder / "run",
        backbone=small_cnn(),
        fusion=DistanceFromSiblings(),
        width=32,
        epochs=(3, 8, 1),
        learning_rates=(3e-3, 3e-3, 1e-5),
        controls=True,
    )
    print(api.evaluate(run.path)["verdict"]["sentence"])
