"""The epochs of one phase: schedule, choice of epoch, and a checkpoint from which they resume exactly."""

import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ciffnet.config import Config
from ciffnet.data.batches import Batch
from ciffnet.data.feed import Shard, feed
from ciffnet.data.sources import Source
from ciffnet.inference import weights
from ciffnet.runtime.cluster import Cluster
from ciffnet.runtime.memory import Choice
from ciffnet.training.step import Step
from tfrecords_tools.errors import InputError, RunError
from tfrecords_tools.terminal import clock, note, progress

History = list[dict[str, Any]]
_PLATEAU_STATE = ("best", "wait", "cooldown_counter")


@dataclass
class Task:
    """What a phase trains, and on what."""

    phase: int
    parts: Mapping[str, keras.Model]
    batches: Callable[[np.random.Generator], list[Batch]]
    source: Source
    roles: Sequence[str]  # which of a batch's `primary` and `context` are loaded
    loss: Callable[[Shard], tf.Tensor]
    warm_loss: Callable[[Shard], tf.Tensor] | None = None  # the same with the backbone held still
    watch: Callable[[], dict[str, float]] | None = None  # gives val_loss and val_auc
    factors: Mapping[str, float] = field(default_factory=dict)
    frozen: Mapping[str, keras.Model] = field(default_factory=dict)  # they do not learn, but draw dropout
    memory: Choice | None = None  # where the step passes images through a backbone

    def step(self, cluster: Cluster, config: Config, warm: bool = False) -> Step:
        parts = {name: part for name, part in self.parts.items() if not (warm and name == "backbone")}
        loss = self.warm_loss if warm and self.warm_loss else self.loss
        return Step(cluster, parts, loss, config.learning_rates[self.phase - 1], self.factors, config)


def run_epoch(task: Task, step: Step, batches: list[Batch], accumulate: int, label: str) -> float:
    """Train on each batch once, and return the mean loss of the real primaries."""
    counts = np.array([batch["real"].sum() for batch in batches])
    together = np.repeat(np.add.reduceat(counts, np.arange(0, len(batches), accumulate)), accumulate)
    shared = ({**batch, "real": batch["real"] / n} for batch, n in zip(batches, together, strict=False))
    total, pending = 0.0, 0.0
    with progress(label, len(batches)) as advance:
        for n, shards in enumerate(
            feed(shared, task.source, task.roles, step.cluster.local, step.cluster.replicas)
        ):
            loss = step(shards, update=(n + 1) % accumulate == 0 or n + 1 == len(batches)) * together[n]
            total += float(pending)  # one step behind, so that a GPU never waits for Python
            pending = loss
            if not math.isfinite(total):
                break
            advance(1)
    step.average_statistics()
    return float((total + float(pending)) / counts.sum())


class Loop:
    """Trains a task up to the config's epochs, and leaves its parts with the chosen epoch's weights."""

    def __init__(self, task: Task, cluster: Cluster, config: Config, fold: int, checkpoint: Path) -> None:
        self.task, self.cluster, self.config, self.fold, self.checkpoint = (
            task,
            cluster,
            config,
            fold,
            checkpoint,
        )
        self.label = f"Fold {fold} phase {task.phase}"
        self.history: History = []
        self.best: weights.Arrays = {}
        self.holder = keras.Model()  # callbacks find the optimiser on a model
        self.plateau = keras.callbacks.ReduceLROnPlateau(
            "val_loss" if task.watch else "loss", config.plateau_factor, config.plateau_patience, mode="min"
        )

    @property
    def chosen_epoch(self) -> int:
        if not (self.task.watch and self.history):
            return len(self.history)
        return int(min(self.history, key=lambda logs: logs["val_loss"])["epoch"])

    def run(self, callbacks: Sequence[keras.callbacks.Callback] = ()) -> History:
        epochs = self.config.epochs[self.task.phase - 1]
        listeners = keras.callbacks.CallbackList(list(callbacks), model=self.holder)
        self.plateau.set_model(self.holder)
        listeners.on_train_begin()
        if self.checkpoint.exists():
            self._resume(epochs)
        for epoch in range(len(self.history), epochs):
            if epoch == 0 or self._warm(epoch) != self._warm(epoch - 1):
                self._begin_stage(epoch)
                self.plateau.on_train_begin()
            listeners.on_epoch_begin(epoch)
            logs = self._epoch(epoch, epochs)
            self.history.append(logs)
            if self.task.watch and self.chosen_epoch == epoch + 1:
                self.best = weights.snapshot(weights.weights_of(self.task.parts))
            self.plateau.on_epoch_end(epoch, dict(logs))
            self._save()
            listeners.on_epoch_end(epoch, dict(logs))
        listeners.on_train_end()
        if self.best:
            weights.restore(weights.weights_of(self.task.parts), self.best, self.checkpoint)
        return self.history

    def _warm(self, epoch: int) -> bool:
        return self.task.warm_loss is not None and epoch < self.config.warmup_epochs

    def _begin_stage(self, epoch: int) -> None:
        """After the warm-up comes a new optimiser: Adam's bias correction assumes one age for all weights."""
        self.step = self.task.step(self.cluster, self.config, self._warm(epoch))
        self.holder.optimizer = self.step.optimizer

    def _epoch(self, epoch: int, epochs: int) -> dict[str, Any]:
        started = time.monotonic()
        label = f"{self.label} epoch {epoch + 1}/{epochs}"
        batches = self.task.batches(
            np.random.default_rng([self.config.seed, self.fold, self.task.phase, epoch])
        )
        measured = {"loss": run_epoch(self.task, self.step, batches, self.config.accumulate, label)}
        sound = math.isfinite(measured["loss"]) and all(
            np.isfinite(variable.numpy()).all()
            for part in self.task.parts.values()
            for variable in part.weights
        )
        if sound and self.task.watch:
            measured |= self.task.watch()
        if not (sound and math.isfinite(measured.get("val_loss", 0))):
            kept = f"The state after epoch {epoch} is kept." if epoch else "Earlier phases are kept."
            raise RunError(
                f"{label}: the loss or a weight is NaN or infinite. {kept} Try precision=float32, or a new "
                "run with lower learning_rates."
            )
        rate, seconds = float(self.step.optimizer.learning_rate.numpy()), time.monotonic() - started
        figures = "  ".join(f"{name} {value:.4f}" for name, value in measured.items())
        note(f"{label}  {figures}  rate {rate:.2g}  {clock(seconds * (epochs - epoch - 1))} left")
        traces = self.step.function.experimental_get_tracing_count()
        return {
            "epoch": epoch + 1,
            **measured,
            "learning_rate": rate,
            "seconds": round(seconds, 2),
            "traces": traces,
        }

    def _variables(self) -> dict[str, list[keras.Variable]]:
        """With the optimiser's, and the seeds of dropout."""
        parts = {name: part.variables for name, part in {**self.task.parts, **self.task.frozen}.items()}
        return parts | self.step.state()

    def _save(self) -> None:
        if self.cluster.chief:
            plateau = {name: getattr(self.plateau, name) for name in _PLATEAU_STATE}
            state = {"history": self.history, "plateau": plateau, "loss_scaled": self.step.scaled}
            best = {f"best/{name}": array for name, array in self.best.items()}
            arrays = weights.snapshot(self._variables()) | best | {"state": np.array(json.dumps(state))}
            weights.save(self.checkpoint, arrays)

    def _resume(self, epochs: int) -> None:
        arrays = weights.load(self.checkpoint)
        state = json.loads(str(arrays["state"]))
        self.history = state["history"]
        if len(self.history) > epochs:
            raise InputError(f"{self.label} has already trained {len(self.history)} epochs, not {epochs}.")
        self._begin_stage(len(self.history) - 1)
        variables = self._variables()
        # Adam's state and the loss scale are stored apart, since the precision may have changed.
        if not (state["loss_scaled"] and self.step.scaled):
            variables.pop("loss_scale", None)
        weights.restore(variables, arrays, self.checkpoint)
        self.best = {name.removeprefix("best/"): a for name, a in arrays.items() if name.startswith("best/")}
        for name, value in state["plateau"].items():
            setattr(self.plateau, name, value)
        note(f"{self.label}: resuming after epoch {len(self.history)}.")
