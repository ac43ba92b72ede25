"""Many variables as a few flat arrays.

A backbone has hundreds of small variables. Packed, a call passes a dozen arrays and not a thousand, and an
update is a few large kernels and not one for each variable, which a GPU would spend its time launching.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import keras
import numpy as np

Packed = dict[str, Any]  # one flat array for each type


class Packing:
    """The places of some variables' values. It serves any variables of the same shapes and types."""

    def __init__(self, variables: Sequence[keras.Variable]) -> None:
        self._places: list[tuple[str, slice, tuple[int, ...]]] = []
        self._lengths: dict[str, int] = {}
        for variable in variables:
            start = self._lengths.get(variable.dtype, 0)
            self._lengths[variable.dtype] = end = start + math.prod(variable.shape)
            self._places.append((variable.dtype, slice(start, end), tuple(variable.shape)))

    def read(self, variables: Sequence[keras.Variable]) -> Packed:
        """Their present values, packed on the host, which compiles nothing."""
        return self._joined([np.asarray(variable.value) for variable in variables], np.concatenate)

    def write(self, variables: Sequence[keras.Variable], packed: Packed) -> None:
        for variable, value in zip(variables, self.unpack(jax.device_get(packed)), strict=True):
            variable.assign(jax.device_put(value))

    def pack(self, values: Sequence[jax.Array]) -> Packed:
        """Within a compiled function."""
        return self._joined(values, jax.numpy.concatenate)

    def unpack(self, packed: Packed) -> list[Any]:
        return [packed[dtype][span].reshape(shape) for dtype, span, shape in self._places]

    def _joined(self, values: Sequence[Any], concatenate: Any) -> Packed:
        by_type: dict[str, list[Any]] = {dtype: [] for dtype in self._lengths}
        for (dtype, _, _), value in zip(self._places, values, strict=True):
            by_type[dtype].append(value.reshape(-1))
        return {dtype: concatenate(own) for dtype, own in by_type.items()}
