"""The trainer of one phase of one fold. `Trainer.train` calls its methods in the order in which they stand.

Variables are made in the engine's scope, which under TensorFlow is that of a MirroredStrategy. The loop is
our own, since Keras 3's `fit` neither exchanges siblings between replicas nor runs on several workers.
"""

import math
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import keras
import numpy as np

from ciffnet.data.alignment import Aligned, record_set_weights
from ciffnet.data.loading import Source
from ciffnet.data.metadata import allowed_classes
from ciffnet.data.sampling import Sampler
from ciffnet.data.splits import Split
from ciffnet.evaluation.metrics import auc
from ciffnet.models.backbones import rebuild_backbone
from ciffnet.models.builders import build_network
from ciffnet.models.network import Network, is_backbone
from ciffnet.runs import networks, weights
from ciffnet.runs.controls import BATCHING
from ciffnet.runs.folder import CROSS_FITTED, WEIGHTS
from ciffnet.training import checkpoints, fine_tuning
from ciffnet.training.callbacks import follows_batches, restored_epoch
from ciffnet.training.checkpoints import Progress
from ciffnet.training.data import TrainingData
from ciffnet.training.optimizer import cosine_schedule
from ciffnet.training.phases import phases_of
from ciffnet.training.results import Results
from ciffnet.training.step import TrainStep
from ciffnet.training.validation import Validator
from tfrecords_tools._support.errors import InputError, RunError
from tfrecords_tools._support.messages import logger
from tfrecords_tools._support.terminal import clock, progress


class Trainer:
    """Trains one phase. It starts from the files that earlier phases left, so a restart changes nothing.

    Args:
        data: What the run trains on.
        split: The fold's rows.
        fold: The fold.
        number: The phase's number, from 1.
        kept_steps: The compiled steps that folds share, since a large model's take minutes to compile. It is
            None if there is only one fold.
    """

    def __init__(
        self,
        data: TrainingData,
        split: Split,
        fold: int,
        number: int,
        kept_steps: dict[Hashable, TrainStep] | None,
    ) -> None:
        self.data, self.split, self.fold, self.number, self.kept_steps = data, split, fold, number, kept_steps
        self.run, self.engine, self.config = data.run, data.engine, data.config
        self.phase, self.epochs = phases_of(self.config)[number - 1], self.config.epochs[number - 1]
        self.label, self.checkpoint = f"Fold {fold} phase {number}", self.run.checkpoint(fold, number)
        rows = data.sets[0].rows
        self.weight_decay = self.config.weight_decay_for((rows["target"][rows["fold"] != fold] == 1).sum())
        self.on_finished: Callable[[TrainStep, int], None] = lambda step, batches: None  # see forecast.py
        self.is_inherited = False  # whether its weights come from the run of `--fine-tune`
        self.check: dict[str, Any] | None = None  # how it compared with the earlier phase: see selection.py
        # If phase 1 is only a probe: the training `rows`, their `part`, and the `offset` of their logits.
        path = self.run.phase(fold, 1) / CROSS_FITTED
        self.cross_fitted = (
            weights.load(path) if number > 1 and self.config.checks_phases and path.exists() else {}
        )

    def train(self, callbacks: Sequence[keras.callbacks.Callback] = ()) -> Results:
        """Train the phase, or the rest of it, and return what its folder is to hold."""
        with progress(f"{self.label}: building the model"):
            self.prepare(self.build_network())
        if self.phase.initialize:
            self.phase.initialize(self)
        if (plan := self.step.memory_plan) and self.epochs:
            logger.info(f"{self.label}: {plan.description}; about {plan.gb:.1f} GB at the peak.")
        chosen_epoch = self.fit(callbacks)
        return self.evaluate(chosen_epoch)

    def build_network(self) -> Network:
        """Build this phase's network, with the earlier phases' weights in the layers that they trained."""
        run, earlier = self.run, self.run.weights_after(self.fold, self.number - 1)
        stored = set(map(weights.layer_of, earlier))

        def new_backbone(name: str) -> keras.Model:
            is_replaced = name in stored or (
                self.phase.copy_prefix and name.startswith(self.phase.copy_prefix)
            )
            return (
                rebuild_backbone(self.data.spec, name)
                if is_replaced
                else networks.starting_backbone(run, name)
            )

        seed = np.random.default_rng([self.config.seed, self.fold, self.number]).integers(2**31)
        with self.engine.building(self.config.precision, int(seed)):
            network = build_network(
                self.config, self.data.spec, run.description.inputs, new_backbone, self.number
            )
        variables = weights.named(network.layers)
        old = weights.stored_layers(variables, earlier)
        weights.restore(
            weights.of_layers(variables, old), earlier, run.phase(self.fold, self.number - 1) / WEIGHTS
        )
        if self.phase.copy_prefix:
            network.copy_weights(self.phase.copy_prefix)
        if run.description.fine_tunes:
            self.is_inherited = fine_tuning.inherit(network, run, self.fold, old)
        return network

    def prepare(self, network: Network) -> None:
        """Freeze what this phase does not train, and set up its batches, its step and its validation."""
        data, config, table = self.data, self.config, self.data.table
        for name in set(self.phase.frozen) & set(network.layers):
            network.layers[name].trainable = False

        kind, rows, per_row = self.phase.sampler, self.training_rows(), {}
        offsets = np.zeros(len(table), np.float32)
        if self.cross_fitted:
            offsets[self.cross_fitted["rows"]] = self.cross_fitted["offset"]
            per_row["logit_offset"] = offsets
        if not kind.whole_patients and (config.extra_weights or config.align_sources):
            per_row["loss_weight"] = record_set_weights(rows, table, config)
        if config.needs_diagnoses and self.number == 1:
            per_row["diagnosis"] = allowed_classes(table, data.sets[0].manifest.positive)
        metadata = (network.metadata, data.metadata) if network.metadata.width else None
        self.sampler = kind(
            rows, table, config, network.uses_context, len(network.extractors) < 2, metadata, per_row
        )

        self.step = self._new_or_kept_step(network)
        self.network = self.step.network
        layers = {name: one for name, one in self.network.layers.items() if name not in self.phase.frozen}
        self.trained_layers, self.trained_weights = layers, weights.named(layers)

        self.source: Source = data.source
        if config.align_sources and rows.max() >= len(data.sets[0]):
            self.source = Aligned(self.source, np.union1d(rows, self.split.train), table)
        self.validator = Validator(data, self.network, self.source, kind.cached_features, offsets)
        if kind.cached_features:
            self.source = data.cached_features(self.network, self.fold, self.sampler.loaded_rows)

    def training_rows(self) -> np.ndarray:
        return self.split.train if self.phase.sampler.whole_patients else self.split.single_images

    def validation_rows(self) -> np.ndarray:
        return self.split.validation

    def _new_or_kept_step(self, network: Network) -> TrainStep:
        """An earlier fold's step is reused, so this fold's weights are copied into its network."""
        roles, kept = self.sampler.roles, {} if self.kept_steps is None else self.kept_steps
        # Fine-tuning may freeze other statistics in one fold than in another, and that changes the step.
        trainable = tuple(
            inner.trainable for layer in network.layers.values() for inner in layer._flatten_layers()
        )
        key = self.number, tuple(roles.items()), trainable
        if key in kept:
            ours, theirs = (weights.named(one.layers, seeds=True) for one in (network, kept[key].network))
            weights.restore(theirs, weights.snapshot(ours), self.checkpoint)
        else:
            kept[key] = TrainStep(
                self.engine, network, self.phase, roles, self.config, self.kept_steps is not None
            )
        return kept[key]

    def fit(self, user_callbacks: Sequence[keras.callbacks.Callback]) -> int:
        """Run the epochs that are left, keep the best epoch's weights, and return its number."""
        config, has_validation = self.config, bool(len(self.validation_rows()))
        plateau = keras.callbacks.ReduceLROnPlateau(
            "val_loss" if has_validation else "loss",
            config.plateau_factor,
            config.plateau_patience,
            mode="min",
        )
        # Callbacks find the optimiser on this model. ReduceLROnPlateau needs no more than an empty one.
        self.model = self.whole_model() if user_callbacks else keras.Model()
        self.model.stop_training = False
        callbacks = keras.callbacks.CallbackList(
            [plateau, *user_callbacks] if config.schedule == "plateau" else list(user_callbacks),
            model=self.model,
            epochs=self.earlier_epochs + self.epochs,
            verbose=0,
        )
        progress = self.progress = self._resume() if self.checkpoint.exists() else self._start()
        logs = self._fold_and_phase()
        callbacks.on_train_begin(logs)
        progress.restore_plateau(plateau)

        while (epoch := len(progress.history)) < self.epochs and progress.stopped_at != self.epochs:
            if epoch and self._is_warm_up(epoch) != self._is_warm_up(epoch - 1):
                self._reset_optimizer(epoch)  # Adam's correction for bias assumes one age for all weights.
                plateau.on_train_begin()
            logs = self.train_epoch(epoch, callbacks) | self._fold_and_phase()
            if (has_validation or config.weight_average) and progress.best_epoch == epoch + 1:
                progress.best = weights.snapshot(self.trained_weights | self.model.optimizer.averages)
            callbacks.on_epoch_end(self.earlier_epochs + epoch, logs)
            progress.record_plateau(plateau)
            progress.stopped_at = self.epochs if self.model.stop_training else None
            if self.engine.chief:
                checkpoints.save(self.checkpoint, progress, self._checkpointed_variables())
        return self.choose_weights(callbacks, logs)

    def train_epoch(self, epoch: int, callbacks: keras.callbacks.CallbackList) -> dict[str, Any]:
        """Train and validate for one epoch, add it to the history, and return its logs."""
        config, step, started = self.config, self._step_for_epoch(epoch), time.monotonic()
        label = self._label_of(epoch)
        logs = {"loss": self.run_epoch(self.sampler, epoch, callbacks)}

        finite = math.isfinite(logs["loss"]) and all(
            np.isfinite(one.numpy()).all() for one in self.trained_weights.values()
        )
        if finite and len(self.validation_rows()):
            callbacks.on_test_begin()
            with self.averaged_weights():
                logs |= self.validate()
            callbacks.on_test_end({name.removeprefix("val_"): logs[name] for name in logs if name != "loss"})
        if not (finite and math.isfinite(logs.get("val_loss", 0))):
            raise RunError(f"{label}: the loss or a weight is NaN or infinite. {self._hints_for_nan(epoch)}")

        rate, seconds = float(step.optimizer.learning_rate.numpy()), time.monotonic() - started
        figures = "  ".join(f"{name} {value:.4f}" for name, value in logs.items())
        logger.info(
            f"{label}  {figures}  learning rate {rate:.2g}  {clock(seconds * (self.epochs - epoch - 1))} left"
        )
        logs["learning_rate"] = rate
        how = {
            "seconds": round(seconds, 2),
            "traces": step.traces,
            **config.model_dump(include=set(BATCHING)),
        }
        self.progress.history.append({"epoch": epoch + 1, **logs, **how})
        return logs

    def run_epoch(
        self, sampler: Sampler, epoch: int, callbacks: keras.callbacks.CallbackList | None
    ) -> float:
        """Draw an epoch's batches, take a step on each, and return the mean loss."""
        config, rates = self.config, None
        batches = sampler.epoch(np.random.default_rng([config.seed, self.fold, self.number, epoch]))
        if config.schedule == "cosine":
            factors = cosine_schedule(epoch, self.epochs, len(batches), config.ramp)
            rates = config.learning_rates[self.number - 1] * factors
        if callbacks:
            callbacks.set_params(callbacks.params | {"steps": len(batches)})
            callbacks.on_epoch_begin(self.earlier_epochs + epoch, self._fold_and_phase())
        of_batches = callbacks if callbacks and any(map(follows_batches, callbacks.callbacks)) else None
        step = self._step_for_epoch(epoch)
        return step.run_epoch(
            sampler, self.source, batches, self._label_of(epoch), rates, of_batches, self.on_finished
        )

    def validate(self) -> dict[str, float]:
        rows = self.validation_rows()
        return self.validator.logs_of(rows, self.validator.logits(rows))

    def choose_weights(self, callbacks: keras.callbacks.CallbackList, logs: dict[str, Any]) -> int:
        """End the `fit`, and return the epoch whose weights stay: the best, unless a callback has chosen."""
        progress, last_weights = self.progress, weights.digest(weights.snapshot(self.trained_weights))
        callbacks.on_train_end(logs)
        if (restored := restored_epoch(callbacks.callbacks)) is not None:
            return restored - self.earlier_epochs + 1
        if last_weights != weights.digest(weights.snapshot(self.trained_weights)):
            return len(progress.history)
        if progress.best:
            weights.restore(self.trained_weights, progress.best, self.checkpoint)
        is_checked = self.config.checks_phases and self.number > 1  # It then logs its own decision.
        if progress.history and not progress.best_epoch and not is_checked:
            logger.info(
                f"{self.label} keeps its starting weights, since no epoch had a lower val_loss than their "
                f"{progress.start_loss:.4f}. A lower learning rate or more epochs may do better."
            )
        return progress.best_epoch

    def evaluate(self, chosen_epoch: int) -> Results:
        """Score the held-out fold. All workers take part."""
        results = Results.of(self, chosen_epoch)
        results.predictions, results.attention = self.validator.out_of_fold(
            self.split.held_out, seed=self.fold
        )
        results.summary["auc"] = auc(results.predictions["label"], results.predictions["target"])
        if not self.sampler.whole_patients:
            results.summary["training_auc"] = self.validator.training_auc(self.sampler.rows)
        return results

    def whole_model(self) -> keras.Model:
        """Return the model that callbacks see, with the backbone that a run on cached maps leaves out."""
        return replace(
            self.network, frozen_backbone=self.data.frozen_backbone if self.data.caches_maps else None
        ).compose()

    @cached_property
    def earlier_epochs(self) -> int:
        """Those of the fold's earlier phases. Callbacks see this phase's epochs numbered on from them."""
        return sum((self.run.summary(self.fold, n) or {})["epochs_trained"] for n in range(1, self.number))

    def _label_of(self, epoch: int) -> str:
        return f"{self.label} epoch {epoch + 1}/{self.epochs}"

    def _fold_and_phase(self) -> dict[str, Any]:
        return {"fold": self.fold, "phase": self.number}

    def _is_warm_up(self, epoch: int) -> bool:
        trains_a_backbone = self.step.memory_plan is not None
        return trains_a_backbone and self.phase.uses_extractor_settings and epoch < self.config.warmup_epochs

    def _step_for_epoch(self, epoch: int) -> TrainStep:
        return self.step.warm_up if self._is_warm_up(epoch) else self.step

    def _reset_optimizer(self, epoch: int) -> None:
        """Start the optimiser of this epoch's step anew, and put it where the callbacks look for it."""
        step = self._step_for_epoch(epoch)
        step.optimizer.reset(self.config.learning_rates[self.number - 1], self.weight_decay)
        self.model.optimizer = step.optimizer
        # Under JAX, Keras calls this when a callback uses its model.
        self.model.jax_state_sync = step.synchronize

    def _start(self) -> Progress:
        self._reset_optimizer(0)
        if len(self.validation_rows()) and self.epochs and math.isfinite(loss := self.validate()["val_loss"]):
            return Progress(start_loss=loss, best=weights.snapshot(self.trained_weights))
        return Progress()

    def _resume(self) -> Progress:
        progress, arrays = checkpoints.load(self.checkpoint, self.config.architecture)
        if (done := len(progress.history)) > self.epochs:
            raise InputError(f"{self.label} has already trained {done} epochs, not {self.epochs}.")
        self._reset_optimizer(done - 1)
        checkpoints.restore(self.checkpoint, arrays, self._checkpointed_variables(), self.trained_layers)
        if progress.best:
            progress.best = weights.matched(self.trained_weights, progress.best, self.checkpoint)
        logger.info(f"{self.label}: resuming after epoch {done}.")
        return progress

    def _checkpointed_variables(self) -> weights.Variables:
        """With the optimiser's, and with dropout's seeds, which also move in frozen layers."""
        small = {name: layer for name, layer in self.network.layers.items() if not is_backbone(name)}
        return weights.named(small | self.trained_layers, seeds=True) | self.model.optimizer.state()

    @contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Put the moving averages in the place of the weights."""
        averages = self.model.optimizer.averages
        own = weights.snapshot({name: self.trained_weights[name] for name in averages})
        for name, average in weights.snapshot(averages).items():
            self.trained_weights[name].assign(average)
        yield
        for name, value in own.items():
            self.trained_weights[name].assign(value)

    def _hints_for_nan(self, epoch: int) -> str:
        hints = f"The state after epoch {epoch} is kept." if epoch else "Earlier phases are kept."
        hints += " Try precision=float32, or a new run with lower learning_rates."
        if sum(one.kind == "gpu" for one in self.engine.accelerators) > 1:
            hints += (
                " Or train each fold on one GPU: CUDA_VISIBLE_DEVICES=0 ciffnet train --fold 0, and so on."
            )
        return hints
