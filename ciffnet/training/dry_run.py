"""`train --dry-run`: what a run would need, from a few measured steps. Nothing is written."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ciffnet.backend import allocator
from ciffnet.backend.base import Engine, Pass
from ciffnet.config import Config
from ciffnet.data import cache
from ciffnet.data.sources import Loaded, Source
from ciffnet.data.splits import Split
from ciffnet.inference.encoding import Encoder, Reader
from ciffnet.inference.passes import Passes
from ciffnet.models import architectures
from ciffnet.models.backbone_spec import BackboneSpec
from ciffnet.models.backbones import fetch_configured
from ciffnet.runs.folder import Run
from ciffnet.training.setup import Ready, Setup
from ciffnet.training.tasks import Task
from tfrecords_tools._support.messages import logger
from tfrecords_tools._support.terminal import clock, say, show_table
from tfrecords_tools.records import Records

_TIMED_STEPS = 2
_QUICK_STEPS_AT_ONCE = 16
_TRAINING_SAMPLE = 1000  # the rows that give the training AUC
_STORED_COPIES = 5  # the weights, and a checkpoint with them, Adam's two moments and the best epoch's weights
_HEADER = ["", "memory plan", "peak GB", "an epoch", "in all", "disk GB"]


@dataclass
class Zeros(Source):
    shape: tuple[int, ...]

    def load(self, rows: np.ndarray, views: np.ndarray) -> Loaded:
        return {"stored": np.zeros((len(rows), *self.shape), np.float32)}


@dataclass
class EmptyCaches:
    """Stands in for the caches, which a dry run does not build."""

    spec: BackboneSpec
    config: Config

    def maps(self) -> Source:
        return Zeros(cache.cached_form(self.spec.output_shape, self.config)[0])

    def vectors(self, fold: int, rows: np.ndarray, encoder: Encoder) -> np.ndarray:
        return np.zeros((1, len(rows), encoder.network.features), np.float32)


class Cost(NamedTuple):
    """One line of the table. `seconds` and `disk` come again for each fold, unless they are `shared`."""

    cells: list[str]  # those before the time
    seconds: float
    disk: int
    compiling: float = 0
    shared: bool = False


def estimate(run: Run, sets: Sequence[Records], splits: Sequence[Split], last: int, engine: Engine) -> None:
    """Print each phase's memory plan, time and disk space. Times are measured on the first fold's rows."""
    passes = Passes(engine, run.config)
    config = passes.config
    with engine.building(config.precision):
        backbone, spec = fetch_configured(config.updated({"weights": "none"}), sets[0].manifest.features)
    network = architectures.find(config.architecture)(
        config, spec, None if config.freeze_backbone else backbone, run.description.inputs
    )
    setup, costs = Setup(sets, passes, EmptyCaches(spec, config), len(splits), run.description.inputs), []
    if setup.caches_maps:
        costs.append(_cache_cost(setup, passes.maps(backbone)))
    for phase in range(1, last + 1):
        logger.info(f"Timing phase {phase}.")
        with engine.building(config.precision):
            network.grow()
        costs.append(_phase_cost(setup, setup.ready(network, 0, splits[0]), splits[0]))
        setup.shared_steps.forget(phase)
        allocator.release_memory()
    size = f" at {spec.size} px" if spec.size else ""
    lines = [[*one.cells, clock(one.compiling + one.seconds), f"{one.disk / 1e9:.2f}"] for one in costs]
    show_table(_HEADER, lines, f"Estimates for one fold of {config.backbone}{size}")
    times = [1 if one.shared else len(splits) for one in costs]
    seconds = sum(one.compiling + count * one.seconds for one, count in zip(costs, times, strict=True))
    disk = sum(count * one.disk for one, count in zip(costs, times, strict=True))
    say(
        f"{len(splits)} fold(s) from the start, without controls, take about {clock(seconds)} and "
        f"{disk / 1e9:.1f} GB of disk, where {cache.free_bytes(run.path) / 1e9:.1f} GB are free. "
        "Nothing was written."
    )


def _cache_cost(setup: Setup, encode: Pass) -> Cost:
    shape, dtype = cache.cached_form(setup.caches.spec.output_shape, setup.config)
    count = cache.view_count(setup.config) * len(setup.table)
    seconds = count * _seconds_per_image(setup, setup.stored, encode)
    disk = count * math.prod(shape) * np.dtype(dtype).itemsize
    return Cost(["cache, for all folds", "", "", ""], seconds, disk, shared=True)


def _phase_cost(setup: Setup, ready: Ready, split: Split) -> Cost:
    task = ready.task
    network, rows = task.network, len(task.sampler.rows)
    epochs = setup.config.epochs[network.phase - 1]
    disk = _STORED_COPIES * 4 * sum(part.count_params() for part in network.trained_parts.values())
    encoded = len(split.held_out)
    if task.sampler.cached_features:  # The validation rows' vectors are kept from epoch to epoch.
        cached = cache.view_count(setup.config) * rows
        encoded += cached + len(split.validation)
        disk += 4 * cached * network.features
    else:
        encoded += (epochs + 1) * len(split.validation)
    if not task.sampler.whole_patients:
        encoded += min(rows, _TRAINING_SAMPLE)
    encoding = 0.0
    if network.stage.scores:
        encoding = _seconds_per_image(setup, setup.source, setup.passes.extractor(network, "primary"))
    compiling, epoch = _epoch_seconds(task) if epochs else (0, 0)
    memory = task.steps.memory
    plan = [memory.words, f"{memory.gb:.1f}"] if memory else ["no backbone pass", ""]
    seconds = epochs * epoch + encoded * len(network.extractors) * encoding
    return Cost([f"phase {network.phase}", *plan, clock(epoch)], seconds, disk, compiling)


def _seconds(work: Callable[[], Any]) -> tuple[float, float]:
    """Of compiling, which the first call includes, and of each later call."""
    started = time.perf_counter()
    work()
    warm = time.perf_counter()
    for _ in range(_TIMED_STEPS):
        work()
    each = (time.perf_counter() - warm) / _TIMED_STEPS
    return max(warm - started - each, 0), each


def _seconds_per_image(setup: Setup, source: Source, encode: Pass) -> float:
    engine, size = setup.passes.engine, setup.config.batch_size
    rows = np.resize(np.arange(len(setup.sets[0])), size * engine.batches_between_waits)
    reader = Reader(engine, source, size)
    return _seconds(lambda: list(reader.stream(encode, rows, np.zeros_like(rows), "Timing")))[1] / len(rows)


def _epoch_seconds(task: Task) -> tuple[float, float]:
    step, batches = task.steps.fresh(), task.batches(np.random.default_rng(0))
    # Quick steps are timed several at once, so that their input is loaded ahead as it is in training.
    is_slow = task.steps.memory and not task.engine.accelerators
    some = batches[: 1 if is_slow else _QUICK_STEPS_AT_ONCE]
    compiling, each = _seconds(lambda: task.run_epoch(step, some, "Timing"))
    return compiling, each * len(batches) / len(some)
