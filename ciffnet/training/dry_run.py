"""`train --dry-run`: what a run would need, from a few measured steps. Nothing is written."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import keras
import numpy as np

from ciffnet.backend import process
from ciffnet.backend.engine import Engine, Forward
from ciffnet.config import FEATURES
from ciffnet.data import cache
from ciffnet.data.loading import Loaded, Source
from ciffnet.data.splits import Split
from ciffnet.models.backbones import fetch_backbone, rebuild_backbone
from ciffnet.models.backbones.spec import BackboneSpec
from ciffnet.models.builders import build_network
from ciffnet.models.network import Network
from ciffnet.runs.folder import Run
from ciffnet.training.data import TrainingData
from ciffnet.training.phases import phases_of
from ciffnet.training.probe import PARTS
from ciffnet.training.trainer import Trainer
from ciffnet.training.validation import TRAINING_SAMPLE
from tfrecords_tools._support.errors import counted
from tfrecords_tools._support.messages import logger
from tfrecords_tools._support.terminal import clock, say, show_table
from tfrecords_tools.records import Records

_TIMED_STEPS = 2
_QUICK_STEPS_AT_ONCE = 16
_STORED_COPIES = 5  # the weights, and a checkpoint with them, Adam's two moments and the best epoch's weights
_HEADER = ["", "memory plan", "peak GB", "an epoch", "in all", "disk GB"]


@dataclass
class _Zeros(Source):
    shape: tuple[int, ...]

    def load(self, rows: np.ndarray, views: np.ndarray) -> Loaded:
        return {"stored": np.zeros((len(rows), *self.shape), np.float32)}


class _WithoutCaches(TrainingData):
    """Zeros stand in for the caches, which a dry run does not build."""

    @cached_property
    def source(self) -> Source:
        return (
            _Zeros(cache.cached_form(self.spec.output_shape, self.config)[0])
            if self.caches_maps
            else self.stored
        )

    def cached_features(self, network: Network, fold: int, rows: np.ndarray) -> Source:
        return _Zeros((network.feature_size,))


class _Cost(NamedTuple):
    """One line of the table. `seconds` and `disk` come again for each fold, unless they are `shared`."""

    cells: list[str]  # the columns before the total time
    seconds: float
    disk: int
    compiling: float = 0
    shared: bool = False


def estimate(
    run: Run,
    sets: Sequence[Records],
    splits: Mapping[int, Split],
    last_phase: int,
    engine: Engine,
    own_backbone: keras.Model | None,
) -> None:
    """Print each phase's memory plan, time and disk space. Times are measured on the first fold's rows."""
    engine.announce(run.config)
    config, (fold, split), costs = engine.resolve(run.config), next(iter(splits.items())), []
    with engine.building(config.precision):
        if config.backbone == FEATURES:
            backbone, spec = None, BackboneSpec.of_features(sets[0].manifest.features, ())
        else:
            backbone, spec = fetch_backbone(config.updated({"weights": "none"}), own_backbone)
    data = _WithoutCaches(run, sets, engine, spec)
    if data.caches_maps:
        costs.append(_cache_cost(data, data.predictor.maps(backbone)))
    for number, phase in enumerate(phases_of(config)[:last_phase], 1):
        logger.info(f"Timing phase {number}.")
        with engine.building(config.precision):
            network = build_network(
                config, spec, run.description.inputs, lambda name: rebuild_backbone(spec, name), number
            )
        trainer = (phase.trainer or Trainer)(data, split, fold, number, {} if len(splits) > 1 else None)
        trainer.prepare(network)
        costs.append(
            _phase_cost(trainer, split) if phase.epochs else _Cost([f"phase {number}", "", "", ""], 0, 0)
        )
        del trainer, network
        process.release_memory()
    size = f" at {spec.size} px" if spec.size else ""
    lines = [[*one.cells, clock(one.compiling + one.seconds), f"{one.disk / 1e9:.2f}"] for one in costs]
    show_table(_HEADER, lines, f"Estimates for one fold of {config.backbone}{size}")
    times = [1 if one.shared else len(splits) for one in costs]
    seconds = sum(one.compiling + count * one.seconds for one, count in zip(costs, times, strict=True))
    disk = sum(count * one.disk for one, count in zip(costs, times, strict=True))
    control = ""
    if config.has_context and last_phase > 1:  # The control repeats the later phases, with less to compute.
        later = sum(one.compiling + len(splits) * one.seconds for one in costs[1 - last_phase :])
        control = f" --controls adds at most {clock(later)}."
    say(
        f"Training {counted(len(splits), 'fold')} from the start takes about {clock(seconds)} and "
        f"{disk / 1e9:.1f} GB of disk, of {cache.free_bytes(run.path) / 1e9:.1f} GB that are free.{control} "
        "Nothing was written."
    )


def _cache_cost(data: TrainingData, forward: Forward) -> _Cost:
    shape, dtype = cache.cached_form(data.spec.output_shape, data.config)
    count = cache.view_count(data.config) * len(data.table)
    seconds = count * _seconds_per_image(data, data.stored, forward)
    return _Cost(
        ["cache, for all folds", "", "", ""],
        seconds,
        count * math.prod(shape) * np.dtype(dtype).itemsize,
        shared=True,
    )


def _phase_cost(trainer: Trainer, split: Split) -> _Cost:
    data, network, sampler, rows = trainer.data, trainer.network, trainer.sampler, len(trainer.sampler.rows)
    disk = _STORED_COPIES * 4 * sum(layer.count_params() for layer in trainer.trained_layers.values())
    encoded, validated = (
        len(trainer.validator.with_context(own)) for own in (split.held_out, split.validation)
    )
    if sampler.cached_features:  # The validation rows' vectors are kept from epoch to epoch.
        cached = cache.view_count(data.config) * len(sampler.loaded_rows)
        encoded += cached + validated
        disk += 4 * cached * network.feature_size
    else:
        encoded += (trainer.epochs + 1) * validated
    if not sampler.whole_patients:
        encoded += min(rows, 2 * TRAINING_SAMPLE)
    encoding = _seconds_per_image(data, data.source, data.predictor.extractor(network, "primary"))
    compiling, epoch = _epoch_seconds(trainer) if trainer.epochs else (0, 0)
    if sampler.cached_features and data.config.checks_phases:  # Each copy's epoch is at most as long.
        epoch *= 1 + PARTS
    plan = trainer.step.memory_plan
    memory = [plan.description, f"{plan.gb:.1f}"] if plan else ["cached features", ""]
    seconds = trainer.epochs * epoch + encoded * len(network.extractors) * encoding
    return _Cost([f"phase {network.phase}", *memory, clock(epoch)], seconds, disk, compiling)


def _seconds(work: Callable[[], Any]) -> tuple[float, float]:
    """The time of compiling, which the first call includes, and that of each later call."""
    started = time.perf_counter()
    work()
    warm = time.perf_counter()
    for _ in range(_TIMED_STEPS):
        work()
    each = (time.perf_counter() - warm) / _TIMED_STEPS
    return max(warm - started - each, 0), each


def _seconds_per_image(data: TrainingData, source: Source, forward: Forward) -> float:
    rows = np.resize(np.arange(len(data.sets[0])), data.config.batch_size * data.engine.batches_between_waits)
    _, seconds = _seconds(lambda: list(data.predictor.stream(forward, source, rows, 0 * rows, "Timing")))
    return seconds / len(rows)


def _epoch_seconds(trainer: Trainer) -> tuple[float, float]:
    step, batches = trainer.step, trainer.sampler.epoch(np.random.default_rng(0))
    step.optimizer.reset(trainer.config.learning_rates[trainer.number - 1], trainer.weight_decay)
    # Quick steps are timed several at once, so that their input is loaded ahead as it is in training.
    some = batches[: 1 if step.memory_plan and not trainer.engine.accelerators else _QUICK_STEPS_AT_ONCE]
    compiling, each = _seconds(lambda: step.run_epoch(trainer.sampler, trainer.source, some, "Timing"))
    return compiling, each * len(batches) / len(some)
