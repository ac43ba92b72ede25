"""The distributed step: one `strategy.run` function, for one machine or many."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from ciffnet.config import Config
from ciffnet.data.feed import Shard
from ciffnet.runs import weights
from ciffnet.runtime.cluster import Cluster

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-7  # Keras's defaults


class ScaledAdam(keras.optimizers.Optimizer):
    """AdamW with a factor on each variable's rate, in the order in which it was built.

    Keras's own weight decay would ignore the factors, and its average would linger on the first weights.
    TensorFlow's fused kernel does the arithmetic of Keras's Adam in one pass, and is much quicker to trace.
    """

    def __init__(
        self, factors: Sequence[float], shrink: float = 0, average: float = 0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.factors, self.shrink, self.average = tuple(factors), shrink, average

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if not self.built:
            super().build(variables)
            self.momentums, self.velocities = self.add_optimizer_variables(
                variables, ["momentum", "velocity"]
            )
            self.averages = self.add_optimizer_variables(variables, "average") if self.average else []

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: tf.Tensor) -> None:
        # Keras has no public way to find the slots of a variable, or of its copy on a replica.
        n, step = self._get_variable_index(variable), tf.cast(self.iterations.value + 1, tf.float32)
        if self.shrink and len(variable.shape) > 1:
            self.assign_sub(variable, variable * (learning_rate * self.factors[n] * self.shrink))
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self.momentums[n].value.handle,
            v=self.velocities[n].value.handle,
            beta1_power=tf.pow(_BETA_1, step),
            beta2_power=tf.pow(_BETA_2, step),
            lr=learning_rate * self.factors[n],
            beta1=_BETA_1,
            beta2=_BETA_2,
            epsilon=_EPSILON,
            grad=gradient,
        )
        if self.average:
            kept = tf.minimum(self.average, (step - 1) / (step + 9))
            self.assign_add(self.averages[n], (1 - kept) * (variable - self.averages[n]))


def gather_pool(vectors: tf.Tensor) -> tf.Tensor:
    """Every replica's vectors, on each replica. Gradients flow back to the replica that encoded them."""
    context = tf.distribute.get_replica_context()
    if context.num_replicas_in_sync == 1:
        return vectors
    return context.all_gather(tf.identity(vectors), axis=0)  # a gather needs a device, which an input lacks


class Step:
    """Trains `parts` on `loss`, which gives each primary's loss from one replica's shard.

    A shard's `real` holds each primary's share of the update, so the replicas' sums add up to the mean
    over all real primaries, however unevenly they are spread over replicas and accumulated batches.
    Keras's own accumulation would weigh batches alike, and carry an epoch's last ones into the next.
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
        self.named = {name: v for name, v in weights.named(parts, seeds=True).items() if v.trainable}
        self.variables = list(self.named.values())
        self.scaled = config.precision == "mixed_float16"
        with cluster.strategy.scope():
            rates = [factors.get(weights.group_of(name), 1.0) for name in self.named]
            self.optimizer = self.adam = ScaledAdam(
                rates, config.weight_decay, config.weight_average, learning_rate=rate
            )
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

    @property
    def averages(self) -> weights.Variables:
        """The moving average of each weight that learns, if the config asks for it."""
        return dict(zip(self.named, self.adam.averages, strict=False))

    def state(self) -> weights.Variables:
        """The optimiser's variables by name, in the order in which version 1 numbered them."""
        found = {
            "optimizer/iterations": self.adam.iterations,
            "optimizer/learning_rate": self.adam.learning_rate,
        }
        for name, momentum, velocity in zip(
            self.named, self.adam.momentums, self.adam.velocities, strict=True
        ):
            found |= {f"optimizer/{name}/momentum": momentum, f"optimizer/{name}/velocity": velocity}
        found |= {f"optimizer/{name}/average": average for name, average in self.averages.items()}
        if self.scaled:
            found |= {
                "loss_scale/steps": self.optimizer.step_counter,
                "loss_scale/scale": self.optimizer.dynamic_scale,
            }
        return found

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
