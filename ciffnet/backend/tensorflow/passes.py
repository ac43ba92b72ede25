"""Tracing and compiling: pure functions of variables, forward passes, and a batch's inputs."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from ciffnet.backend.stateless import GivenValues
from ciffnet.backend.tensorflow.batches import Replicas
from ciffnet.data.loader import Placed
from ciffnet.data.model_input import model_input, only_casts


class Pure:
    """A function that is traced with its variables' values as arguments, and with `xla` compiled whole.

    It then holds no variable, so it serves a twin of its model too, and any replica's copy.
    """

    def __init__(self, function: Callable[..., Any], variables: Sequence[keras.Variable], xla: bool) -> None:
        self.variables = variables

        def pure(values: Sequence[tf.Tensor], *arguments: Any) -> tuple[Any, dict[int, tf.Tensor]]:
            with GivenValues(variables, values) as scope:
                result = function(*arguments)
            return result, scope.changes()

        self._traced = tf.function(pure, jit_compile=xla, autograph=False)

    def __call__(self, *arguments: Any) -> Any:
        return self.with_variables(self.variables, *arguments)

    def with_variables(self, variables: Sequence[keras.Variable], *arguments: Any) -> Any:
        result, changes = self._traced([tf.convert_to_tensor(one.value) for one in variables], *arguments)
        for n, value in changes.items():
            variables[n].assign(value)
        return result


class Forward:
    """The engine's `Compiled`. A twin gets only a small graph of its own, which reads its variables."""

    def __init__(self, replicas: Replicas, pure: Pure) -> None:
        self._replicas, self._pure = replicas, pure
        self._graphs: dict[tuple[int, ...], Callable[..., Placed]] = {}

    def __call__(self, variables: Sequence[keras.Variable]) -> Callable[..., Placed]:
        replicas, on_replica = self._replicas, partial(self._pure.with_variables, variables)

        def everywhere(*placed: Placed) -> Placed:
            results = replicas.run(lambda *own: on_replica(*own), *placed)
            return list(replicas.strategy.experimental_local_results(results))

        return self._graphs.setdefault(tuple(map(id, variables)), tf.function(everywhere, autograph=False))


def is_being_compiled() -> bool:
    """Whether the function that is being traced will go to XLA as a whole."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def model_inputs(loaded: Mapping[str, tf.Tensor], on_cpu: bool) -> tf.Tensor:
    if only_casts(loaded):
        return tf.cast(loaded["stored"], tf.float32)
    if on_cpu and not is_being_compiled():
        # One image stays in the processor's cache, and no other batch size compiles anything again.
        return tf.map_fn(_one_input, loaded, fn_output_signature=tf.float32)
    return _all_inputs(loaded)


_one_input = tf.function(model_input, jit_compile=True, autograph=False)


@tf.function(jit_compile=True, autograph=False)
def _all_inputs(loaded: Mapping[str, tf.Tensor]) -> tf.Tensor:
    return tf.vectorized_map(model_input, loaded, fallback_to_while_loop=False)


def gradient(function: Callable[[Any], tf.Tensor], tensors: Any) -> Any:
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(tensors)
        result = function(tensors)
    return tape.gradient(result, tensors, unconnected_gradients="zero")
