"""The distributed step: one `strategy.run` function, for one machine or many."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ciffnet.backend import update
from ciffnet.backend.step import Job, Step, Tensors
from ciffnet.backend.tensorflow.batches import Replicas
from ciffnet.backend.tensorflow.passes import Pure
from ciffnet.data.loader import Placed


class TensorFlowStep(Step):
    """Each replica finds its gradients, all sum them, and each makes the same update to its own copy.

    With `xla`, the gradients are one compiled function and the update another. XLA can neither exchange the
    pool between replicas nor loop over uneven chunks. Such a step has the inputs, the backbone and the loss
    compiled apart.
    """

    def __init__(self, job: Job, replicas: Replicas) -> None:
        super().__init__(job)
        self._replicas, self._strategy = replicas, replicas.strategy
        self._exchanges = job.objective.uses_pool and self._strategy.num_replicas_in_sync > 1
        self._loss: Callable[..., Any] = job.objective.loss
        self._find: Callable[..., Any] = self._loss_and_gradients
        self._apply: Callable[..., Any] = self._update
        if job.config.xla:
            learning = list(self.learning.values())
            model = [*learning, *self.others]
            self._apply = Pure(self._update, [*learning, *self.optimizer.variables], True)
            if self._exchanges or job.plan.chunks > 1:
                self._loss = Pure(job.objective.loss, model, True)
            else:
                self._find = Pure(self._loss_and_gradients, [*model, *self.optimizer.counters.values()], True)
        self._step = tf.function(self._everywhere, autograph=False)
        self._statistics = [
            variable.value
            for name in job.learning
            for layer in job.parts[name]._flatten_layers()  # Only models list their layers in public.
            if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
            for variable in (layer.moving_mean, layer.moving_variance)
        ]
        self._average = tf.function(lambda: replicas.run(lambda: self._average_statistics()), autograph=False)

    def __call__(self, batch: Placed, constants: Placed, rate: float, due: bool = True) -> tf.Tensor:
        return self._step(batch, constants, np.array(rate, np.float32), np.array(due))

    def settle(self) -> None:
        """Keras 3 lets each replica keep moving statistics of its own. Give all of them the mean."""
        if self._statistics and self._strategy.num_replicas_in_sync > 1:
            self._average()

    def _everywhere(self, batch: Placed, constants: Placed, rate: tf.Tensor, due: tf.Tensor) -> tf.Tensor:
        self.compilations += 1

        def on_replica(own_batch: Tensors, own_constants: Tensors) -> tf.Tensor:
            loss, gradients = self._find(own_batch | own_constants)
            if self._strategy.num_replicas_in_sync > 1:
                gradients = tf.distribute.get_replica_context().all_reduce("SUM", gradients)
            self._apply(gradients, rate, due)
            return loss

        return self._strategy.reduce("SUM", self._replicas.run(on_replica, batch, constants), axis=None)

    def _loss_and_gradients(self, batch: Tensors) -> tuple[tf.Tensor, list[tf.Tensor]]:
        weights = [variable.value for variable in self.learning.values()]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(weights)
            encoded = self.job.objective.encode(batch)
            if self._exchanges:
                # Gradients flow back to the replica that encoded each vector. A gather needs a device, which
                # an input lacks until it has passed through an operation.
                own_pool = tf.identity(encoded["context"])
                encoded["context"] = tf.distribute.get_replica_context().all_gather(own_pool, axis=0)
            loss = self._loss(batch, encoded)
            scaled = update.scaled(loss, self.optimizer.counters)
        found = tape.gradient(scaled, weights)
        return loss, [
            tf.zeros(weight.shape) if gradient is None else tf.convert_to_tensor(gradient)
            for gradient, weight in zip(found, weights, strict=True)
        ]

    def _update(self, gradients: Sequence[tf.Tensor], rate: tf.Tensor, due: tf.Tensor) -> None:
        config = self.job.config
        groups = [update.Group(*one) for one in zip(self.cells, gradients, self.treatments, strict=True)]
        adam = update.adam if config.xla else _fused_adam
        update.update(groups, self.optimizer.counters, rate, due, config.weight_average, adam)

    def _average_statistics(self) -> None:
        own = [tf.identity(tf.convert_to_tensor(variable)) for variable in self._statistics]
        means = tf.distribute.get_replica_context().all_reduce("MEAN", own)
        for variable, mean in zip(self._statistics, means, strict=True):
            variable.assign(mean)


def _fused_adam(
    cells: update.Cells, gradient: tf.Tensor, size: tf.Tensor, beta_1: tf.Tensor, beta_2: tf.Tensor
) -> None:
    """`update.adam` as one kernel, which without XLA takes half the time and is much quicker to trace."""
    tf.raw_ops.ResourceApplyAdam(
        var=cells["weight"].value.handle,
        m=cells["momentum"].value.handle,
        v=cells["velocity"].value.handle,
        beta1_power=0.0,  # `size` has the correction for bias already.
        beta2_power=0.0,
        lr=size,
        beta1=beta_1,
        beta2=beta_2,
        epsilon=update.EPSILON,
        grad=gradient,
    )
