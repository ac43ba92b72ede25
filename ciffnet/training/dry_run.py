"""`train --dry-run`: what a run would need, from a few measured steps. Nothing is written."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ciffnet.data import cache
from ciffnet.data.sources import Loaded, Source, WithMasks, stored_inputs
from ciffnet.data.splits import Split, all_rows, with_masks
from ciffnet.models import architectures
from ciffnet.models.backbone_spec import BackboneSpec
from ciffnet.models.backbones import fetch_configured
from ciffnet.runs.folder import Run
from ciffnet.runtime import allocator
from ciffnet.runtime.encoding import Reader
from ciffnet.runtime.engines.base import Engine, Pass
from ciffnet.runtime.passes import Passes
from ciffnet.training.steps import Steps
from ciffnet.training.tasks import Task, sampler_for, training_rows
from ciffnet_support.terminal import clock, note, say, show_table
from tfrecords_tools.records import Records

_TIMED_STEPS = 2
_TRAINING_SAMPLE = 1000


@dataclass
class Zeros(Source):
    """Stands in for a cache that is not built."""

    shape: tuple[int, ...]

    def load(self, rows: np.ndarray, views: np.ndarray) -> Loaded:
        return {"stored": np.zeros((len(rows), *self.shape), np.float32)}


def _seconds(work: Callable[[], Any]) -> tuple[float, float]:
    """Of starting, which traces the step, and of each later step."""
    started = time.perf_counter()
    work()
    warm = time.perf_counter()
    for _ in range(_TIMED_STEPS):
        work()
    each = (time.perf_counter() - warm) / _TIMED_STEPS
    return max(warm - started - each, 0), each


def estimate(
    run: Run,
    records: Records,
    extras: Sequence[Records],
    splits: Sequence[Split],
    last: int,
    engine: Engine,
) -> None:
    """Print each phase's memory plan, time and disk space. Times are measured on the first fold's rows."""
    config, split, table = engine.resolve(run.config), splits[0], all_rows(records, extras)
    with engine.building(config.precision):
        backbone, spec = None, BackboneSpec.of_features(records.manifest.features)
        if not config.on_features:
            backbone, spec = fetch_configured(config.updated({"weights": "none"}))
        network = architectures.find(config.architecture)(
            config, spec, None if config.freeze_backbone else backbone
        )
        network.grow()
    source: Source = stored_inputs([records, *extras], config)

    passes = Passes(engine, config)

    def seconds_per_image(encode: Pass) -> float:
        reader, rows = Reader(engine, source, config.batch_size), split.train[: config.batch_size]
        return _seconds(lambda: list(reader.stream(encode, rows, 0 * rows, "Timing")))[1] / config.batch_size

    lines, seconds, disk, views = [], 0.0, 0, cache.view_count(config)
    if backbone is not None and config.freeze_backbone:
        shape, dtype = cache.cached_form(spec.output_shape, config)
        seconds = views * len(table) * seconds_per_image(passes.maps(backbone))
        source, disk = Zeros(shape), np.dtype(dtype).itemsize * views * len(table) * int(np.prod(shape))
        lines.append(["cache, for all folds", "", "", "", clock(seconds), f"{disk / 1e9:.2f}"])
    encoding = 0.0
    for phase, epochs in enumerate(config.epochs[:last], 1):
        note(f"Timing phase {phase}.")
        with engine.building(config.precision):
            while network.phase < phase:
                network.grow()
        stage, inputs = network.stage, source
        if stage.scores and not (encoding and stage.sampler.whole_patients):
            encoding = seconds_per_image(passes.extractor(network, "primary"))
        rows, cached = training_rows(stage, split), stage.sampler.cached_features
        if stage.segment:
            rows, inputs = (
                with_masks(split, table).single_images,
                WithMasks(source, [records, *extras], config),
            )
        sampler = sampler_for(network, rows, table)
        steps = Steps(engine, network, sampler.roles)
        task = Task(steps, sampler, Zeros((network.features,)) if cached else inputs)
        encoded = (1 if cached else epochs) * len(split.validation) + len(split.held_out)
        encoded += views * len(rows) * cached + min(len(rows), _TRAINING_SAMPLE) * (
            not stage.sampler.whole_patients
        )
        start, epoch = _epoch_seconds(task) if epochs else (0, 0)
        took = start + epochs * epoch + encoded * len(network.extractors) * encoding
        # The weights, and a checkpoint with them, Adam's two moments and the best epoch's weights.
        stored = 5 * 4 * sum(part.count_params() for part in network.trained_parts.values())
        stored += 4 * views * len(rows) * network.features * cached
        memory = (steps.memory.words, f"{steps.memory.gb:.1f}") if steps.memory else ("no backbone pass", "")
        lines.append([f"phase {phase}", *memory, clock(epoch), clock(took), f"{stored / 1e9:.2f}"])
        seconds, disk = seconds + start + len(splits) * (took - start), disk + len(splits) * stored
        allocator.release_memory()
    header = ["", "memory plan", "peak GB", "an epoch", "in all", "disk GB"]
    show_table(
        header,
        lines,
        f"Estimates for one fold of {config.backbone}" + f" at {spec.size} px" * bool(spec.size),
    )
    say(
        f"{len(splits)} fold(s) from the start, without controls, take about {clock(seconds)} and "
        f"{disk / 1e9:.1f} GB of disk, where {cache.free_bytes(run.path) / 1e9:.1f} GB are free. "
        "Nothing was written."
    )


def _epoch_seconds(task: Task) -> tuple[float, float]:
    step, batches = task.steps.fresh(), task.batches(np.random.default_rng(0))
    # Quick steps are timed several at once, so that their input is loaded ahead as it is in training.
    some = batches[: 1 if task.steps.memory and not task.engine.accelerators else 16]
    start, each = _seconds(lambda: task.run_epoch(step, some, "Timing"))
    return start, each * len(batches) / len(some)
