"""The epochs of one stage: the choice of epoch, and a checkpoint from which they resume exactly."""

import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras
import numpy as np

from ciffnet.models.network import is_backbone
from ciffnet.runs import weights
from ciffnet.runs.course import BATCHING
from ciffnet.training.schedule import Schedule
from ciffnet.training.tasks import Task
from tfrecords_tools._support.errors import InputError, RunError
from tfrecords_tools._support.messages import logger
from tfrecords_tools._support.terminal import clock

History = list[dict[str, Any]]
_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")


def _follows_batches(callback: keras.callbacks.Callback) -> bool:
    """Whether it has a batch hook of its own. Only then is it worth waiting for each batch's loss."""
    return any(
        getattr(getattr(callback, hook), "__func__", None) is not getattr(keras.callbacks.Callback, hook)
        for hook in _BATCH_HOOKS
    )


class Loop:
    """Trains a task up to the config's epochs, and leaves its parts with the chosen epoch's weights.

    `validate` gives `val_loss` and `val_auc`. Without it the last epoch is chosen. With it, the
    starting weights are a candidate too, as epoch 0.
    """

    def __init__(
        self, task: Task, validate: Callable[[], dict[str, float]] | None, fold: int, checkpoint: Path
    ) -> None:
        self.task, self.validate, self.fold, self.checkpoint = task, validate, fold, checkpoint
        config, self.phase = task.config, task.network.phase
        self.epochs, self.label = config.epochs[self.phase - 1], f"Fold {fold} phase {self.phase}"
        self.trained = weights.named(task.network.trained_parts)
        self.history: History = []
        self.best: weights.Arrays = {}
        self.start_loss: float | None = None  # A checkpoint from before format version 3 has none.
        self.schedule = Schedule(config, self.phase, "val_loss" if validate else "loss")

    @property
    def chosen_epoch(self) -> int:
        if not (self.validate and self.history):
            return len(self.history)
        best = min(self.history, key=lambda logs: logs["val_loss"])
        if self.start_loss is not None and self.start_loss < best["val_loss"]:
            return 0
        return int(best["epoch"])

    def run(self, model: keras.Model, callbacks: Sequence[keras.callbacks.Callback] = ()) -> History:
        """Callbacks find the weights, the optimiser and `stop_training` on `model`, as they do in `fit`."""
        self.model, model.stop_training = model, False
        if self.checkpoint.exists():
            self._resume()
        else:
            self._judge_start()
            self._new_optimizer(0)
        hooks = keras.callbacks.CallbackList(list(callbacks), model=model, epochs=self.epochs, verbose=0)
        steps, batch_hooks = self.task.steps, hooks if any(map(_follows_batches, callbacks)) else None
        hooks.on_train_begin(self._where())
        while (epoch := len(self.history)) < self.epochs and not model.stop_training:
            if epoch and steps.is_warm_up(epoch) != steps.is_warm_up(epoch - 1):
                self._new_optimizer(epoch)
            batches = self.task.batches(
                np.random.default_rng([self.task.config.seed, self.fold, self.phase, epoch])
            )
            hooks.set_params(hooks.params | {"steps": len(batches)})
            hooks.on_epoch_begin(epoch, self._where())
            logs = self._epoch(epoch, batches, batch_hooks)
            self.history.append(logs)
            if (self.validate or self.step.averages) and self.chosen_epoch == epoch + 1:
                self.best = weights.snapshot(self.trained | self.step.averages)
            logs = {name: value for name, value in logs.items() if name != "epoch"}  # Keras passes it apart.
            self.schedule.end_epoch(epoch, logs)
            self._save()
            hooks.on_epoch_end(epoch, logs | self._where())
        hooks.on_train_end(self._where())
        if self.best:
            weights.restore(self.trained, self.best, self.checkpoint)
        if self.history and not self.chosen_epoch:
            logger.info(
                f"{self.label} keeps its starting weights, since no epoch had a lower val_loss than "
                f"their {self.start_loss:.4f}. A lower rate or more epochs may do better."
            )
        return self.history

    def _where(self) -> dict[str, int]:
        """What callbacks' logs say of the `fit` in hand."""
        return {"fold": self.fold, "phase": self.phase}

    def _judge_start(self) -> None:
        if self.validate and self.epochs and math.isfinite(loss := self.validate()["val_loss"]):
            self.start_loss, self.best = loss, weights.snapshot(self.trained)

    def _new_optimizer(self, epoch: int) -> None:
        """The end of a warm-up needs one, since Adam's bias correction assumes one age for all weights."""
        self.step = self.task.steps.fresh(self.task.steps.is_warm_up(epoch))
        self.model.optimizer = self.step.optimizer
        # Under JAX, Keras calls this whenever a callback reaches for its model.
        self.model.jax_state_sync = self.step.settle
        self.schedule.begin(self.model)

    def _epoch(self, epoch: int, batches: list[Any], hooks: Any) -> dict[str, Any]:
        started, label = time.monotonic(), f"{self.label} epoch {epoch + 1}/{self.epochs}"
        rates = self.schedule.rates(epoch, len(batches))
        measured = {"loss": self.task.run_epoch(self.step, batches, label, hooks, rates)}
        finite = math.isfinite(measured["loss"]) and all(
            np.isfinite(variable.numpy()).all() for variable in self.trained.values()
        )
        if finite and self.validate:
            with self._averaged():
                measured |= self.validate()
        if not (finite and math.isfinite(measured.get("val_loss", 0))):
            kept = f"The state after epoch {epoch} is kept." if epoch else "Earlier phases are kept."
            raise RunError(
                f"{label}: the loss or a weight is NaN or infinite. {kept} {self._cures_for_nan()}"
            )
        rate, seconds = float(self.step.optimizer.learning_rate.numpy()), time.monotonic() - started
        figures = "  ".join(f"{name} {value:.4f}" for name, value in measured.items())
        logger.info(f"{label}  {figures}  rate {rate:.2g}  {clock(seconds * (self.epochs - epoch - 1))} left")
        costs = {"seconds": round(seconds, 2), "traces": self.step.compilations}
        batching = self.task.config.model_dump(include=set(BATCHING))  # A control must have had the same.
        return {"epoch": epoch + 1, **measured, "learning_rate": rate, **costs, **batching}

    def _cures_for_nan(self) -> str:
        cures = "Try precision=float32, or a new run with lower learning_rates."
        if sum(one.kind == "gpu" for one in self.task.engine.accelerators) > 1:
            cures += (
                " Or train each fold on one GPU: CUDA_VISIBLE_DEVICES=0 ciffnet train --fold 0, and so on."
            )
        return cures

    @contextmanager
    def _averaged(self) -> Iterator[None]:
        """Put the moving averages in the place of the weights."""
        own = weights.snapshot({name: self.trained[name] for name in self.step.averages})
        for name, average in weights.snapshot(self.step.averages).items():
            self.trained[name].assign(average)
        yield
        for name, value in own.items():
            self.trained[name].assign(value)

    def _variables(self) -> weights.Variables:
        """With the optimiser's, and dropout's seeds, which also move in parts that do not learn."""
        network = self.task.network
        parts = {name: part for name, part in network.parts.items() if not is_backbone(name)}
        return weights.named(parts | network.trained_parts, seeds=True) | self.step.state()

    def _save(self) -> None:
        if self.task.engine.chief:
            state = {"history": self.history, "plateau": self.schedule.state(), "start_loss": self.start_loss}
            best = {f"best/{name}": array for name, array in self.best.items()}
            arrays = weights.snapshot(self._variables()) | best | {"state": np.array(json.dumps(state))}
            weights.save(self.checkpoint, arrays)

    def _resume(self) -> None:
        arrays = weights.load(self.checkpoint)
        state = json.loads(str(arrays["state"]))
        self.history, self.start_loss = state["history"], state.get("start_loss")
        if len(self.history) > self.epochs:
            raise InputError(
                f"{self.label} has already trained {len(self.history)} epochs, not {self.epochs}."
            )
        self._new_optimizer(len(self.history) - 1)
        # The loss scale is absent if the precision has changed, and version 1 lacks some idle parts.
        groups = {"optimizer", *self.task.network.trained_parts, *map(weights.group_of, arrays)}
        stored = {name: v for name, v in self._variables().items() if weights.group_of(name) in groups}
        weights.restore(stored, arrays, self.checkpoint)
        best = {name.removeprefix("best/"): one for name, one in arrays.items() if name.startswith("best/")}
        if best:
            self.best = weights.matched(self.trained, best, self.checkpoint)
        self.schedule.restore(state["plateau"])
        logger.info(f"{self.label}: resuming after epoch {len(self.history)}.")
