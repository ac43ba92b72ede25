"""A training step, from a loaded batch to the update. It is written once, and each engine compiles it."""

from collections.abc import Callable, Mapping
from functools import cache, cached_property

import keras
import numpy as np
from keras import ops

from ciffnet.backend import memory
from ciffnet.backend.backbone_pass import Plan, learning_batch_norms
from ciffnet.backend.engine import Engine
from ciffnet.config import Config
from ciffnet.data.loading import Source, load_ahead
from ciffnet.data.sampling import Batch, Sampler
from ciffnet.layers.base import Tensor
from ciffnet.models.ciffnet import POOLING_LAYERS
from ciffnet.models.losses import Tensors, lesion_loss_of, weight_of_class
from ciffnet.models.network import Network, is_backbone, layers_of, with_backbone_call
from ciffnet.runs import weights
from ciffnet.training.optimizer import Optimizer
from ciffnet.training.phases import Phase
from tfrecords_tools._support.errors import InputError
from tfrecords_tools._support.terminal import progress

_MIXED_TARGETS = ("label", "loss_weight", "diagnosis")


class TrainStep:
    """Trains a network's trainable weights, batch by batch.

    All that differs between folds comes with the batch or lies in variables, so one step serves all folds.

    Args:
        engine: The engine.
        network: The network, built in the engine's scope.
        phase: Its phase.
        roles: The roles whose images a batch loads, with the number of each.
        config: The resolved settings.
        beside_other_steps: Whether other phases' steps stay in memory, for the next fold.
        warm_up: Whether to freeze the backbones.

    Attributes:
        memory_plan: How the step fits in memory, if it passes a gradient through a backbone.
    """

    def __init__(
        self,
        engine: Engine,
        network: Network,
        phase: Phase,
        roles: Mapping[str, int],
        config: Config,
        beside_other_steps: bool = False,
        warm_up: bool = False,
    ) -> None:
        self.engine, self.network, self.phase, self.roles, self.config = engine, network, phase, roles, config
        self._python_calls, self._lesion_loss = 0, lesion_loss_of(config)
        head = network.training_model or network.head
        encodes = not (network.training_model or phase.sampler.cached_features)
        extractors = {role: network.extractor(role) for role in roles} if encodes else {}

        layers = layers_of(*extractors.values(), head)
        named = weights.named(layers, seeds=True)
        trained = {
            name: variable
            for name, variable in named.items()
            if variable.trainable and not (warm_up and is_backbone(weights.layer_of(name)))
        }
        with engine.scope():
            self.optimizer = Optimizer(
                trained, list(map(self._learning_rate_factor, trained)), config, engine.adam_kernel(config)
            )
        self._variables = list(
            {id(one): one for one in (*named.values(), *self.optimizer.all_variables)}.values()
        )

        self._trained_backbones = set(filter(is_backbone, map(weights.layer_of, trained)))
        self._share_batch_statistics(layers)
        self._backbone_pass = cache(lambda backbone: engine.backbone_pass(backbone, config))
        self.memory_plan = self._plan_memory([*extractors.values(), head], beside_other_steps)
        self.head = self._with_planned_passes(head)
        self.extractors = {role: self._with_planned_passes(model) for role, model in extractors.items()}
        self._compile()

    # One step

    def train_step(self, batch: Tensors, learning_rate: Tensor, apply_update: Tensor) -> Tensor:
        """Train on one replica's share of a batch, and return its share of the loss.

        `run_epoch` calls this as `self.compiled`. `_gradients` is `loss_and_gradients` and `_update` is the
        optimiser's `update`, each wrapped in XLA where `_compile` finds that possible.
        """
        loss, gradients = self._gradients(batch)
        self._update(self.engine.all_reduce(gradients), learning_rate, apply_update)
        return loss

    def loss_and_gradients(self, batch: Tensors) -> tuple[Tensor, list[Tensor]]:
        def scaled_loss() -> tuple[Tensor, Tensor]:
            loss = self.compute_loss(batch, self.forward(batch))
            return self.optimizer.scale_loss(loss), loss

        return self.engine.weight_gradients(scaled_loss, self.optimizer.trained, self._variables)

    def forward(self, batch: Tensors) -> Tensors:
        """Augment each role's images, encode them, and pass the vectors through the head."""
        inputs = {}
        for role in self.roles:
            x = self._mixed(batch, self.engine.model_inputs(batch[role]))
            if role in self.extractors:  # Otherwise the inputs are cached vectors, or the head takes images.
                x = self.extractors[role](x, training=True)
            if f"{role}_metadata" in batch:
                x = ops.concatenate([x, self._mixed(batch, batch[f"{role}_metadata"])], axis=-1)
            inputs[role] = x
        if "context" in inputs:  # A lesion's siblings may have been encoded on another device.
            inputs |= {"context": self.engine.all_gather(inputs["context"]), "index": batch["index"]}
        if "primary" not in inputs:  # With one extractor, the primaries were encoded as part of the pool.
            inputs["primary"] = ops.take(inputs["context"], batch["primary_in_pool"], axis=0)
        if not (self.engine.runs_replicas_apart and self.config.dropout and not self.network.training_model):
            return self._head(inputs)
        # Each replica runs the head on the whole batch, so that dropout draws as it would on one device.
        whole = {name: x if name == "context" else self.engine.all_gather(x) for name, x in inputs.items()}
        outputs = self._head(whole)
        return {
            name: x if name == "context_logit" else self.engine.own_share(x) for name, x in outputs.items()
        }

    def compute_loss(self, batch: Tensors, outputs: Tensors) -> Tensor:
        """Return the sum of the primaries' losses, each divided by the number of primaries in the update.

        These sums add up to the mean, however unevenly replicas and accumulated batches share the primaries.
        """

        def lesion_loss(labels: Tensor, logits: Tensor) -> Tensor:
            return self._lesion_loss(labels, logits) * weight_of_class(labels, batch["class_weights"])

        def each_loss(targets: Tensors) -> Tensor:
            each = self.phase.loss(targets, outputs, lesion_loss, self.config)
            return each * targets["loss_weight"] if "loss_weight" in targets else each

        each = each_loss(batch)
        if "mix" in batch:
            partners = {name: self._partners(batch[name]) for name in _MIXED_TARGETS if name in batch}
            each = batch["mix"] * each + (1 - batch["mix"]) * each_loss({**batch, **partners})
        penalties = [one.regularizer(one.value) for one in self.optimizer.trained if one.regularizer]
        return ops.sum(sum(penalties, each) * batch["sample_weight"])

    def _mixed(self, batch: Tensors, values: Tensor) -> Tensor:
        if "mix" not in batch:
            return values
        own = ops.reshape(batch["mix"], [-1] + [1] * (len(values.shape) - 1))
        return own * values + (1 - own) * self._partners(values)

    def _partners(self, values: Tensor) -> Tensor:
        """In mixup, each row is blended with the one before it in the whole batch."""
        return self.engine.own_share(ops.roll(self.engine.all_gather(values), 1, axis=0))

    # One epoch

    def run_epoch(
        self,
        sampler: Sampler,
        source: Source,
        batches: list[Batch],
        label: str,
        learning_rates: np.ndarray | None = None,
        callbacks: keras.callbacks.CallbackList | None = None,
        on_finished: Callable[["TrainStep", int], None] = lambda step, batches: None,
    ) -> float:
        """Load each batch ahead of its turn, and take a step on it.

        Args:
            sampler: What drew the batches.
            source: What loads their rows.
            batches: The batches, as row numbers.
            label: The title of the progress bar.
            learning_rates: One for each batch. By default it is the optimiser's.
            callbacks: These get the loss after each batch, which makes the host wait for the device.
            on_finished: This gets the step and a count of batches, whenever more are known to have ended.

        Returns:
            The mean loss of all primaries.
        """
        counts = np.array([batch["sample_weight"].sum() for batch in batches])
        update_of = np.arange(len(batches)) // min(self.config.accumulate, len(batches))
        in_update = np.bincount(update_of, counts).astype(np.float32)[update_of]
        apply_update = np.append(np.diff(update_of) > 0, True)
        weighted = (
            sampler.with_values(batch) | {"sample_weight": batch["sample_weight"] / primaries}
            for batch, primaries in zip(batches, in_update, strict=True)
        )
        variable, total, unread = self.optimizer.learning_rate, 0.0, []
        learning_rate = variable.numpy()
        with progress(label, len(batches)) as advance:
            for n, batch in enumerate(load_ahead(weighted, source, list(self.roles), self.engine)):
                if learning_rates is not None:
                    learning_rate = learning_rates[n]
                if callbacks:  # They see the learning rate on the optimiser, and may change it there.
                    if learning_rates is not None:
                        self.synchronize()
                        variable.assign(learning_rate)
                    callbacks.on_train_batch_begin(n)
                    learning_rate = variable.numpy()
                loss = self.compiled(batch, np.array(learning_rate, np.float32), np.array(apply_update[n]))
                unread.append((loss, in_update[n]))
                if callbacks or len(unread) == self.engine.batches_between_waits or n + 1 == len(batches):
                    total += sum(float(loss) * float(primaries) for loss, primaries in unread)
                    advance(len(unread))
                    on_finished(self, len(unread))
                    unread.clear()
                if callbacks:
                    callbacks.on_train_batch_end(n, {"loss": total / counts[: n + 1].sum()})
                if not np.isfinite(total) or (callbacks and callbacks.model.stop_training):
                    counts = counts[: n + 1]
                    break
        self.synchronize()
        if learning_rates is not None:
            variable.assign(learning_rate)
        return total / float(counts.sum())

    def synchronize(self) -> None:
        """Write the results of all steps so far to the variables. JAX does not do so at each step."""
        self.compiled.synchronize()

    @property
    def traces(self) -> int:
        """How often the step has been traced, which should be once. A trace may call it for each replica."""
        return self._python_calls // (len(self.engine.local) if self.engine.runs_replicas_apart else 1)

    @cached_property
    def warm_up(self) -> "TrainStep":
        """The same step with frozen backbones, and an optimiser of its own."""
        return TrainStep(self.engine, self.network, self.phase, self.roles, self.config, warm_up=True)

    # Setting it up

    def _learning_rate_factor(self, weight_name: str) -> float:
        layer = weights.layer_of(weight_name)
        if not self.phase.uses_extractor_settings:
            return 1.0
        if is_backbone(layer):
            return self.config.backbone_rate
        return self.config.mksa_rate if layer in POOLING_LAYERS else 1.0

    def _share_batch_statistics(self, layers: Mapping[str, keras.Layer]) -> None:
        """Let BatchNorm see the whole batch on several devices, as it does on one."""
        norms = [one for layer in layers.values() for one in learning_batch_norms(layer)]
        if norms and self.config.batch_size % self.engine.replicas and not self.phase.sampler.whole_patients:
            raise InputError(
                f"--batch-size must be a multiple of the {self.engine.replicas} devices, since padding would "
                "change BatchNorm's statistics."
            )
        for norm in norms:
            norm.synchronized = self.engine.runs_replicas_apart

    def _plan_memory(self, models: list[keras.Model], beside_other_steps: bool) -> memory.MemoryPlan | None:
        if not self._trained_backbones:
            return None
        layers = self.network.layers
        size = memory.StepSize(
            passes=tuple(map(self.engine.images_per_memory, self.roles.values())),
            weights=sum(layer.count_params() for layer in layers.values()),
            head_values=sum(map(memory.values_outside_backbones, set(models))),
            beside_other_steps=beside_other_steps,
        )
        value_bytes = 4 if self.config.precision == "float32" else 2
        # All have one architecture, but one whose BatchNorm learns rules out chunks.
        passes = (self._backbone_pass(layers[name]) for name in sorted(self._trained_backbones))
        footprint = memory.Footprint(max(passes, key=lambda one: one.updates_statistics), value_bytes)
        return footprint.choose_plan(size, float(self.config.memory_gb))

    def _with_planned_passes(self, model: keras.Model) -> keras.Model:
        """Make a model with the same layers, whose backbones run as the memory plan says."""

        def call(backbone: keras.Model, images: Tensor) -> Tensor:
            if not (self.memory_plan and backbone.name in self._trained_backbones):
                return self._backbone_pass(backbone).predict(images)
            earlier = model.layers[: model.layers.index(backbone)]
            to_input = any(one.trainable_weights and not is_backbone(one.name) for one in earlier)
            return self._backbone_pass(backbone).train(
                images, self.memory_plan.plan._replace(to_input=to_input)
            )

        return with_backbone_call(model, call)

    def _compile(self) -> None:
        engine, config, plan = self.engine, self.config, self.memory_plan.plan if self.memory_plan else Plan()
        self._gradients: Callable[..., tuple[Tensor, list[Tensor]]] = self.loss_and_gradients
        self._update: Callable[..., None] = self.optimizer.update
        self._head: Callable[[Tensors], Tensors] = lambda inputs: dict(self.head(inputs, training=True))
        # Under TensorFlow, XLA can neither exchange values between replicas nor loop over uneven chunks.
        # In such a step, the augmentation and each backbone are still compiled separately.
        if config.xla and plan.chunks == 1 and not engine.runs_replicas_apart:
            self._gradients = engine.with_xla(self.loss_and_gradients, self._variables)
        elif config.xla and config.dropout and not (self.network.training_model or config.fusion):
            # XLA has a random generator of its own, which dropout must use in every form of the step.
            self._head = engine.with_xla(self._head, self._variables)
        if config.xla and not config.optimizer:
            self._update = engine.with_xla(
                self.optimizer.update, [*self.optimizer.trained, *self.optimizer.variables]
            )

        def counting_traces(*arguments: Tensor) -> Tensor:
            self._python_calls += 1
            return self.train_step(*arguments)

        self.compiled = engine.compile_step(counting_traces, self._variables, config)
