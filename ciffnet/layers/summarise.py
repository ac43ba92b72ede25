import math
from collections.abc import Sequence
from typing import Any

from keras import ops

from ciffnet.layers.base import Module, Shape, Tensor, serialisable
from ciffnet.layers.patch_grid import tokens_as_map

STATISTICS = ("class", "mean", "centre", "spread")


def _middle_half(length: int) -> slice:
    """Leave out a quarter at each end, rounded to the nearest place, and down on a tie."""
    margin = math.ceil(length / 4 - 0.5)
    return slice(margin, length - margin)


@serialisable
class Summarise(Module):
    """Pool a feature map, or a transformer's tokens, in several ways, and join the results.

    Args:
        statistics: Any of `class` (the class token, which is skipped for a map), `mean`, `centre` (the mean
            of the middle half of each side) and `spread` (the standard deviation over positions).
        side: For tokens, the patches along one side of the image.

    Shapes:
        `(batch, height, width, channels)` or `(batch, tokens, channels)` to `(batch, statistics * channels)`.

    Example:
        `Summarise(["mean", "spread"])(ops.ones((2, 8, 8, 3)))` has shape `(2, 6)`.
    """

    def __init__(self, statistics: Sequence[str] = STATISTICS, side: int = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if set(statistics) <= {"class"} or not set(statistics) <= set(STATISTICS):
            raise ValueError(f"Summarise needs statistics among {STATISTICS}, and not the first alone.")
        self.statistics = tuple(statistics)
        self.side = side

    def as_map(self, inputs: Tensor) -> Tensor:
        if len(inputs.shape) == 4:
            return inputs
        return tokens_as_map(inputs, self.side)

    def call(self, inputs: Tensor) -> Tensor:
        inputs = ops.cast(inputs, "float32")
        maps = self.as_map(inputs)
        rows, columns = _middle_half(maps.shape[1]), _middle_half(maps.shape[2])
        pool = {
            "class": lambda: inputs[:, 0],
            "mean": lambda: ops.mean(maps, axis=(1, 2)),
            "centre": lambda: ops.mean(maps[:, rows, columns], axis=(1, 2)),
            "spread": lambda: ops.sqrt(ops.var(maps, axis=(1, 2)) + 1e-6),
        }
        pooled = [pool[name]() for name in self._kinds(inputs.shape)]
        return ops.cast(ops.concatenate(pooled, axis=-1), self.compute_dtype)

    def _kinds(self, shape: Shape) -> list[str]:
        has_class_token = len(shape) == 3 and shape[1] > self.side**2
        return [name for name in self.statistics if name != "class" or has_class_token]

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape[0], len(self._kinds(input_shape)) * input_shape[-1]
