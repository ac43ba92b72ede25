"""What the layers share: their base class, their registration with Keras, and a safe maximum."""

import inspect
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

Tensor = Any  # a tensor of whichever Keras backend is in use
Shape = tuple[Any, ...]
serialisable = keras.saving.register_keras_serializable(package="ciffnet")


class Module(keras.layers.Layer):
    """A layer that stores each constructor argument under its own name, from which its config is made."""

    def get_config(self) -> dict[str, Any]:
        parameters = inspect.signature(type(self).__init__).parameters.values()
        names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD and p.name != "self"]
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}

    def dense(self, name: str, inputs: int, units: int, activation: str | None = None, **kwargs: Any) -> Any:
        """Make a dense sublayer and build it at once, so that its weights exist when a model is loaded."""
        initializer = "he_normal" if activation == "relu" else "glorot_uniform"
        layer = keras.layers.Dense(
            units, activation, kernel_initializer=initializer, dtype=self.dtype_policy, name=name, **kwargs
        )
        layer.build((None, inputs))
        return layer

    def require_positive(self, **values: int) -> None:
        for name, value in values.items():
            if value < 1:
                raise ValueError(f"{type(self).__name__} needs {name} of 1 or more, not {value}.")


def peak(values: Tensor, axes: Sequence[int]) -> Tensor:
    """Return what `ops.max` does with `keepdims`, but send the whole gradient to one position.

    The gradient of `ops.max` is divided among the values that equal the maximum. XLA may compute those
    values a second time with other rounding. Then none equals the maximum, and the gradient is NaN.
    """
    for axis in axes:
        values = ops.take_along_axis(values, ops.argmax(values, axis, keepdims=True), axis)
    return values
