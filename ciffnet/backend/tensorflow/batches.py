"""Batches on a strategy's devices. A placed value lists a nest of tensors for each local replica."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from ciffnet.data.loader import Placed


class Replicas:
    """This worker's replicas of a strategy.

    Attributes:
        local: Their numbers among all workers' replicas.
    """

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self.strategy = strategy
        numbers: list[int] = []
        strategy.experimental_distribute_values_from_function(
            lambda context: numbers.append(context.replica_id_in_sync_group)
        )
        self.local = range(min(numbers), max(numbers) + 1)
        self._gathered = tf.function(self._gather, autograph=False, reduce_retracing=True)

    def put(self, split: Mapping[str, Any], whole: Mapping[str, np.ndarray]) -> Placed:
        def on_replica(number: int, device: str) -> Any:
            def own_rows(array: np.ndarray) -> np.ndarray:
                each = len(array) // len(self.local)
                return array[number * each : (number + 1) * each]

            with tf.device(device):  # A constant is made on the host, and its identity on the device.
                arrays = {**tf.nest.map_structure(own_rows, split), **whole}
                return tf.nest.map_structure(lambda array: tf.identity(tf.constant(array)), arrays)

        return [on_replica(*pair) for pair in enumerate(self.strategy.extended.worker_devices)]

    def run(self, function: Callable[..., Any], *placed: Placed) -> Any:
        """Within a `tf.function`: call `function` on each replica, with its part of each argument."""
        arguments = self.strategy.experimental_distribute_values_from_function(
            lambda context: tuple(one[context.replica_id_in_sync_group - self.local.start] for one in placed)
        )
        return self.strategy.run(tf.autograph.experimental.do_not_convert(function), arguments)

    def fetch(self, result: Placed) -> Any:
        if len(self.local) < self.strategy.num_replicas_in_sync:
            result = [self._gathered(result)]
        return tf.nest.map_structure(lambda *parts: np.concatenate([one.numpy() for one in parts]), *result)

    def _gather(self, result: Placed) -> Any:
        spread = self.run(lambda own: tf.nest.map_structure(tf.identity, own), result)
        return tf.nest.map_structure(lambda one: self.strategy.gather(one, 0), spread)
