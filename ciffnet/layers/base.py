"""What every layer here shares."""

import inspect
from typing import Any

import keras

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
        """A dense child, built at once so that its weights exist when a saved model is loaded."""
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
