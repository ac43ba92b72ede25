"""How long the whole `train` command will take, from the speed of its first batches."""

import time
from collections.abc import Mapping

from ciffnet.config import Config
from ciffnet.data.cache import view_count
from ciffnet.data.splits import Split
from ciffnet.runs.folder import Run
from ciffnet.training.phases import phases_of
from ciffnet.training.step import TrainStep
from tfrecords_tools._support.messages import logger
from tfrecords_tools._support.terminal import clock

_TIMED_BATCHES, _TIMED_SECONDS = 2, 1.0  # It waits for both, after the batch that compiles the step.
_FORWARD = 0.3  # what scoring an image costs, beside training on it
_CONTEXT = 1.15  # how many context images a patient group has for each primary
_COPIES = 3  # what a checked phase 2 costs, with its copies, beside an unchecked one
_DAY = 24 * 3600


class Forecast:
    """Logs one estimate. Its unit of work is training on one image or, with no backbone to train, one lesion.

    Args:
        run: The run.
        splits: The folds that the command trains.
        last_phase: The phase that it stops after.
        with_control: Whether it then trains the control.
    """

    def __init__(self, run: Run, splits: Mapping[int, Split], last_phase: int, with_control: bool) -> None:
        self.config, self.work, self.is_given = run.config, 0.0, False
        self._step: TrainStep | None = None
        self._what = f"{run.path} and its control" if with_control else str(run.path)
        for fold, split in splits.items():
            for number in run.phases[:last_phase]:
                done = (run.summary(fold, number) or {"epochs": 0})["epochs"]
                epochs = max(run.config.epochs[number - 1] - done, 0)
                self.work += _work(run.config, number, split, epochs, run.config.has_context)
                if with_control and number > 1:
                    self.work += _work(run.config, number, split, epochs, False)

    def count(self, step: TrainStep, batches: int) -> None:
        """Note that a step has finished some more batches, and log the estimate once enough are timed."""
        if self.is_given or not (step.memory_plan or self.config.freeze_backbone):
            return
        if step is not self._step:
            self._step, self._started, self._batches = step, time.monotonic(), 0
            return
        self._batches += batches
        seconds = time.monotonic() - self._started
        if self._batches < _TIMED_BATCHES or seconds < _TIMED_SECONDS:
            return
        per_batch = sum(step.roles.values()) if step.memory_plan else self.config.batch_size
        self.is_given, total = True, self.work * seconds / (self._batches * per_batch)
        about = f"{total / _DAY:.1f} days" if total > _DAY else clock(total)
        is_too_slow = total > _DAY and not step.engine.accelerators and not self.config.freeze_backbone
        hint = " On a CPU, a new --run with --config b0_frozen is far quicker." if is_too_slow else ""
        logger.info(f"At this speed, training {self._what} takes about {about} in all.{hint}")


def _work(config: Config, number: int, split: Split, epochs: int, has_context: bool) -> float:
    sampler = phases_of(config)[number - 1].sampler
    rows = len(split.train if sampler.whole_patients else split.single_images)
    if config.freeze_backbone:
        return epochs * rows * (_COPIES if sampler.cached_features and config.checks_phases else 1)
    if sampler.cached_features:  # Its epochs cost little beside its cache, which the control shares.
        return view_count(config) * rows * _FORWARD if epochs and has_context else 0
    passes = 1.0
    if sampler.whole_patients and has_context:
        passes = _CONTEXT if config.shared_extractor else 1 + _CONTEXT
    return passes * epochs * (rows + _FORWARD * len(split.validation))
