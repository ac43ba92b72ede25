"""The distributed step: one `strategy.run` function, for one machine or many."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from ciffnet.config import Config
from ciffnet.data.feed import Shard
from ciffnet.runtime.cluster import Cluster


class ScaledAdam(keras.optimizers.Adam):
    """Adam with a factor on each variable's rate, in the order in which it was built.

    TensorFlow's fused kernel does Keras's arithmetic in one pass, and is much quicker to trace.
    """

    def __init__(self, factors: Sequence[float], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.factors = tuple(factors)

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: tf.Tensor) -> None:
        n, step = self._get_variable_index(variable), tf.cast(self.iterations.value + 1, tf.float32)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self._momentums[n].value.handle,
            v=self._velocities[n].value.handle,
            beta1_power=tf.pow(self.beta_1, step),
            beta2_power=tf.pow(self.beta_2, step),
            lr=learning_rate * self.factors[n],
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=self.epsilon,
            grad=gradient,
        )


def whole_pool(vectors: tf.Tensor) -> tf.Tensor:
    """Every replica's vectors, on each replica. Gradients flow back to the replica that encoded them."""
    context = tf.distribute.get_replica_context()
    if context.num_replicas_in_sync == 1:
        return vectors
    return context.all_gather(tf.identity(vectors), axis=0)  # a gather needs a device, which an input lacks


class Step:
    """Trains `parts` on `loss`, which gives each primary's loss from one replica's shard.

    A shard's `real` holds each primary's share of the update, so the replicas' sums add up to the mean
    over all real primaries, however unevenly they are spread over replicas and accumulated batches.
    """

    def __init__(
        self,
        cluster: Cluster,
        parts: Mapping[str, keras.Model],
        loss: Callable[[Shard], tf.Tensor],
        rate: float,
        factors: Mapping[str, float],
        config: Config,
    ) -> None:
        self.cluster, self.loss = cluster, loss
        pairs = [
            (v, factors.get(name, 1.0)) for name, part in parts.items() for v in part.variables if v.trainable
        ]
        self.variables = [variable for variable, _ in pairs]
        self.scaled = config.precision == "mixed_float16"
        with cluster.strategy.scope():
            self.optimizer = ScaledAdam([factor for _, factor in pairs], learning_rate=rate)
            if self.scaled:
                self.optimizer = keras.optimizers.LossScaleOptimizer(self.optimizer)
            self.optimizer.build(self.variables)
            local = {
                "synchronization": tf.VariableSynchronization.ON_READ,
                "aggregation": tf.VariableAggregation.SUM,
            }
            self.sums = [
                tf.Variable(tf.zeros(v.shape), trainable=False, **local)
                for v in self.variables
                if config.accumulate > 1
            ]
        self.function = tf.function(self._everywhere, autograph=False)
        self._statistics = [
            variable.value
            for part in parts.values()
            for layer in part._flatten_layers()
            if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
            for variable in (layer.moving_mean, layer.moving_variance)
        ]
        self._average = tf.function(lambda: cluster.strategy.run(self._average_on_replica), autograph=False)

    def __call__(self, shards: list[Shard], update: bool = True) -> tf.Tensor:
        """Return the batch's loss. Without `update`, keep its gradients for the next batch that has one."""
        return self.function(shards, update)

    def average_statistics(self) -> None:
        """Keras 3 lets each replica keep moving statistics of its own. Give all of them the mean."""
        if self._statistics and self.cluster.replicas > 1:
            self._average()

    @tf.autograph.experimental.do_not_convert
    def _average_on_replica(self) -> None:
        own = [tf.identity(tf.convert_to_tensor(variable)) for variable in self._statistics]
        means = tf.distribute.get_replica_context().all_reduce("MEAN", own)
        for variable, mean in zip(self._statistics, means, strict=True):
            variable.assign(mean)

    def state(self) -> dict[str, list[keras.Variable]]:
        if not self.scaled:
            return {"optimizer": self.optimizer.variables}
        scale = [self.optimizer.step_counter, self.optimizer.dynamic_scale]
        return {"optimizer": self.optimizer.inner_optimizer.variables, "loss_scale": scale}

    def _everywhere(self, shards: list[Shard], update: bool) -> tf.Tensor:
        losses = self.cluster.run(lambda shard: self._on_replica(shard, update), shards)
        return self.cluster.strategy.reduce("SUM", losses, axis=None)

    @tf.autograph.experimental.do_not_convert
    def _on_replica(self, shard: Shard, update: bool) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(self.loss(shard) * shard["real"])
            objective = self.optimizer.scale_loss(loss)
        found = tape.gradient(objective, [v.value for v in self.variables])
        gradients = [
            tf.zeros(v.shape) if g is None else tf.convert_to_tensor(g)
            for g, v in zip(found, self.variables, strict=True)
        ]
        if self.sums:
            gradients = [gradient + kept for gradient, kept in zip(gradients, self.sums, strict=True)]
            for kept, gradient in zip(self.sums, gradients, strict=True):
                kept.assign(tf.zeros_like(gradient) if update else gradient)
        if update:
            if self.scaled:  # an overflow on any replica must make all of them skip the update
                overflow = tf.where(self.optimizer.check_finite(gradients), 0.0, float("nan"))
                gradients[0] += tf.distribute.get_replica_context().all_reduce("SUM", overflow)
            self.optimizer.apply(gradients, self.variables)
        return loss
