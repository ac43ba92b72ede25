"""`train --dry-run`: what a run would need, from a few measured steps. Nothing is written."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ciffnet.data import cache
from ciffnet.data.sources import Source, WithMasks, stored_inputs
from ciffnet.data.splits import Split, all_rows, with_masks
from ciffnet.models import architectures
from ciffnet.models.backbone_spec import BackboneSpec
from ciffnet.models.backbones import fetch_configured
from ciffnet.runs.folder import Run
from ciffnet.runs.networks import precision
from ciffnet.runtime import process
from ciffnet.runtime.cluster import Cluster
from ciffnet.runtime.scoring import Encoder, encode_all
from ciffnet.training.tasks import Task, training_rows
from ciffnet_support.terminal import clock, note, say, show_table
from tfrecords_tools.records import Records

_TIMED_STEPS = 2
_TRAINING_SAMPLE = 1000


class Zeros(NamedTuple):
    """Stands in for a cache that is not built."""

    shape: tuple[int, ...]

    def take(self, rows: np.ndarray, draws: np.ndarray) -> tf.Tensor:
        return tf.zeros((len(rows), *self.shape))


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
    cluster: Cluster,
) -> None:
    """Print each phase's memory plan, time and disk space. Times are measured on the first fold's rows."""
    config, split, table = cluster.resolve(run.config), splits[0], all_rows(records, extras)
    with cluster.strategy.scope(), precision(config.precision):
        backbone, spec = None, BackboneSpec.of_features(records.manifest.features)
        if not config.on_features:
            backbone, spec = fetch_configured(config.updated({"weights": "none"}))
        network = architectures.find(config.architecture)(
            config, spec, None if config.freeze_backbone else backbone
        )
        network.grow()
    source: Source = stored_inputs([records, *extras], config)

    def seconds_per_image(function: Callable[[tf.Tensor], tf.Tensor]) -> float:
        encoder = Encoder(cluster, function, source, config.batch_size)
        return _seconds(lambda: encoder(split.train[: config.batch_size]))[1] / config.batch_size

    lines, seconds, disk, views = [], 0.0, 0, cache.view_count(config)
    if backbone is not None and config.freeze_backbone:
        calls, (shape, dtype) = cluster.backbone_calls(config), cache.cached_form(spec.output_shape, config)
        seconds = views * len(table) * seconds_per_image(lambda x: calls.predict(backbone, x))
        source, disk = Zeros(shape), np.dtype(dtype).itemsize * views * len(table) * int(np.prod(shape))
        lines.append(["cache, for all folds", "", "", "", clock(seconds), f"{disk / 1e9:.2f}"])
    calls = cluster.backbone_calls(config)
    encoding = 0.0
    for phase, epochs in enumerate(config.epochs[:last], 1):
        note(f"Timing phase {phase}.")
        with cluster.strategy.scope(), precision(config.precision):
            while network.phase < phase:
                network.grow()
        stage, inputs = network.stage, source
        if stage.scores and not (encoding and stage.whole_patients):
            encoding = seconds_per_image(lambda x: encode_all([network], x, calls)[0]) / len(
                network.extractors
            )
        rows, cached = training_rows(stage, split), stage.batches == "cached features"
        if stage.segment:
            rows, inputs = (
                with_masks(split, table).single_images,
                WithMasks(source, [records, *extras], config),
            )
        task = Task(network, Zeros((network.features,)) if cached else inputs, rows, table, cluster)
        encoded = (1 if cached else epochs) * len(split.validation) + len(split.held_out)
        encoded += views * len(rows) * cached + min(len(rows), _TRAINING_SAMPLE) * (not stage.whole_patients)
        start, epoch = _epoch_seconds(task) if epochs else (0, 0)
        took = start + epochs * epoch + encoded * len(network.extractors) * encoding
        # The weights, and a checkpoint with them, Adam's two moments and the best epoch's weights.
        stored = 5 * 4 * sum(part.count_params() for part in network.trained_parts.values())
        stored += 4 * views * len(rows) * network.features * cached
        memory = (task.memory.words, f"{task.memory.gb:.1f}") if task.memory else ("no backbone pass", "")
        lines.append([f"phase {phase}", *memory, clock(epoch), clock(took), f"{stored / 1e9:.2f}"])
        seconds, disk = seconds + len(splits) * took, disk + len(splits) * stored
        process.release_memory()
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
    step, batches = task.step(), task.batches(np.random.default_rng(0))
    # Quick steps are timed several at once, so that their input is loaded ahead as it is in training.
    some = batches[: 1 if task.memory else 16]
    start, each = _seconds(lambda: task.run_epoch(step, some, "Timing"))
    return start, each * len(batches) / len(some)
