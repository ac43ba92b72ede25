from typing import Any

import numpy as np
from keras import ops

from ciffnet.layers.base import Module, Shape, Tensor, serialisable


@serialisable
class Standardise(Module):
    """Centre and scale each feature with fixed statistics. Until `adapt` is called, it changes nothing.

    Unlike Keras's `Normalization`, it reads its variables on every call, so weights that are assigned
    later take effect.

    Shapes:
        `(..., features)`, unchanged.

    Example:
        `layer = Standardise(); layer.build((None, 8)); layer.adapt(training_features)`
    """

    def build(self, input_shape: Shape) -> None:
        self.mean = self.add_weight(input_shape[-1:], "zeros", trainable=False, name="mean")
        self.deviation = self.add_weight(input_shape[-1:], "ones", trainable=False, name="deviation")

    def adapt(self, features: np.ndarray, floor: float = 0.05) -> None:
        """Take the statistics of `features`, of shape `(samples, features)`.

        Each deviation is at least `floor` times the mean one, so that a channel which is nearly constant in
        training cannot explode on a new image. With a `floor` of 0, a feature that never varies is scaled by
        its size instead.
        """
        deviation = features.std(axis=0, dtype=np.float64)
        if floor:
            deviation = np.maximum(deviation, max(floor * deviation.mean(), 1e-6))
        else:
            deviation = np.where(deviation == 0, 1 + np.abs(features[0]), deviation)
        self.mean.assign(features.mean(axis=0, dtype=np.float64).astype(np.float32))
        self.deviation.assign(deviation.astype(np.float32))

    def call(self, inputs: Tensor) -> Tensor:
        return ops.divide(ops.subtract(inputs, self.mean), self.deviation)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape


MOST_DEVIATIONS = 8.0


@serialisable
class StandardiseKnown(Module):
    """Centre and scale the numbers at a vector's end. An unknown one stays 0, which is then the mean.

    Args:
        count: How many numbers end the vector. They are 0 where unknown, and follow as many flags, which are
            1 where the number is known.

    Shapes:
        `(..., features)`, unchanged.

    Example:
        `layer = StandardiseKnown(2); layer.build((None, 8)); layer.adapt(training_vectors)`
    """

    def __init__(self, count: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.count = count

    def build(self, input_shape: Shape) -> None:
        self.mean = self.add_weight((self.count,), "zeros", trainable=False, name="mean")
        self.deviation = self.add_weight((self.count,), "ones", trainable=False, name="deviation")

    def adapt(self, vectors: np.ndarray) -> None:
        """Take each number's statistics from the rows in which it is known."""
        mean, deviation = np.zeros(self.count, np.float32), np.ones(self.count, np.float32)
        for n in range(self.count):
            values = vectors[vectors[:, n - 2 * self.count] == 1, n - self.count].astype(np.float64)
            if len(values):  # A number that never varies is scaled by its size.
                mean[n], deviation[n] = values.mean(), values.std() or 1 + abs(values[0])
        self.mean.assign(mean)
        self.deviation.assign(deviation)

    def call(self, vectors: Tensor) -> Tensor:
        known, values = vectors[..., -2 * self.count : -self.count], vectors[..., -self.count :]
        scaled = ops.divide(values - ops.multiply(known, self.mean), self.deviation)
        scaled = ops.clip(scaled, -MOST_DEVIATIONS, MOST_DEVIATIONS)
        return ops.concatenate([vectors[..., : -self.count], scaled], axis=-1)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape
