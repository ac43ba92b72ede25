"""Compiling forward passes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import jax
import keras

from ciffnet.backend.jax.batches import Layout
from ciffnet.backend.jax.packing import Packed, Packing
from ciffnet.backend.stateless import GivenValues
from ciffnet.config import Config
from ciffnet.data.loader import Placed
from ciffnet.data.model_input import model_input


def products_of(config: Config) -> AbstractContextManager[Any]:
    """Left alone, a TPU multiplies float32 matrices in bfloat16, and a recent GPU in 19 bits."""
    return jax.default_matmul_precision("float32") if config.precision == "float32" else nullcontext()


class Forward:
    """The engine's `Compiled`."""

    def __init__(
        self,
        function: Callable[..., Any],
        variables: Sequence[keras.Variable],
        config: Config,
        layout: Layout,
    ) -> None:
        self._layout, self._packing = layout, Packing(variables)

        def forward(packed: Packed, *arguments: Any) -> Any:
            with GivenValues(variables, self._packing.unpack(packed)), products_of(config):
                return function(*arguments)

        self._compiled = jax.jit(forward, out_shardings=layout.split)

    def __call__(self, variables: Sequence[keras.Variable]) -> Callable[..., Placed]:
        return partial(self._compiled, jax.device_put(self._packing.read(variables), self._layout.whole))


def model_inputs(loaded: Mapping[str, jax.Array]) -> jax.Array:
    # Without the barrier, XLA may repeat the warp in each operation that reads its result.
    return jax.lax.optimization_barrier(jax.vmap(model_input)(loaded))


def gradient(function: Callable[[Any], jax.Array], tensors: Any) -> Any:
    return jax.grad(lambda given: function(given).sum())(tensors)
