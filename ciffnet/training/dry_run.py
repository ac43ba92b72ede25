"""`train --dry-run`: what a run would need, from a few measured steps. Nothing is written."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ciffnet.config import Config
from ciffnet.data.sources import Images, Source
from ciffnet.inference.scoring import Encoder, encode_all
from ciffnet.inference.weights import precision
from ciffnet.models.backbones import fetch_backbone
from ciffnet.models.network import Network
from ciffnet.runs import Run
from ciffnet.runtime import process
from ciffnet.runtime.cluster import Cluster
from ciffnet.training import caches, tasks
from ciffnet.training.loop import Task, run_epoch
from ciffnet.training.split import Split, all_rows
from tfrecords_tools.records import Records
from tfrecords_tools.terminal import clock, note, say, show_table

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
    run: Run, records: Records, extra: Records | None, splits: Sequence[Split], last: int, cluster: Cluster
) -> None:
    """Print each phase's memory plan, time and disk space. Times are measured on the first fold's rows."""
    config, split, table = cluster.resolve(run.config), splits[0], all_rows(records, extra)
    with cluster.strategy.scope(), precision(config.precision):
        backbone, spec = fetch_backbone(config.backbone, "none", config.size or 0)
        network = Network(config, spec, None if config.freeze_backbone else backbone)
    source: Source = Images([records, extra] if extra else [records], spec.size, config)

    def seconds_per_image(function: Callable[[tf.Tensor], tf.Tensor]) -> float:
        encoder = Encoder(cluster, function, source, config.batch_size)
        return _seconds(lambda: encoder(split.train[: config.batch_size]))[1] / config.batch_size

    lines, seconds, disk, views = [], 0.0, 0, caches.view_count(config)
    if config.freeze_backbone:
        calls, shape = cluster.backbone_calls(config), caches.cached_shape(spec, config)
        seconds = views * len(table) * seconds_per_image(lambda x: calls.predict(backbone, x))
        source, disk = Zeros(shape), 2 * views * len(table) * int(np.prod(shape))
        lines.append(["cache, for all folds", "", "", "", clock(seconds), f"{disk / 1e9:.2f}"])
    calls = cluster.backbone_calls(config)
    encoding = seconds_per_image(lambda x: encode_all([network], x, calls)[0])
    for phase in range(1, last + 1):
        note(f"Timing phase {phase}.")
        if phase > 1:
            with cluster.strategy.scope(), precision(config.precision):
                network.grow(phase)
        epochs, features = config.epochs[phase - 1], spec.map_shape[-1]
        if phase == 2:
            task = tasks.second_phase(network, Zeros((features,)), split.train, table)
            encoded = views * len(split.train) + len(split.watch) + len(split.held_out)
        else:
            make, rows = (
                (tasks.first_phase, split.first_phase) if phase == 1 else (tasks.third_phase, split.train)
            )
            task = make(network, source, rows, table, cluster)
            encoded = (epochs * len(split.watch) + len(split.held_out)) * (1 + network.has_two_extractors)
            encoded += min(len(rows), _TRAINING_SAMPLE) * (phase == 1)
        start, epoch = _epoch_seconds(task, cluster, config) if epochs else (0, 0)
        took = start + epochs * epoch + encoded * encoding
        # The weights, and a checkpoint with them, Adam's two moments and the best epoch's weights.
        stored = 5 * 4 * sum(part.count_params() for part in task.parts.values())
        stored += 4 * views * len(split.train) * features * (phase == 2)
        memory = (task.memory.words, f"{task.memory.gb:.1f}") if task.memory else ("no backbone pass", "")
        lines.append([f"phase {phase}", *memory, clock(epoch), clock(took), f"{stored / 1e9:.2f}"])
        seconds, disk = seconds + len(splits) * took, disk + len(splits) * stored
        process.release_memory()
    header = ["", "memory plan", "peak GB", "an epoch", "in all", "disk GB"]
    show_table(header, lines, f"Estimates for one fold of {config.backbone} at {config.size} px")
    say(
        f"{len(splits)} fold(s) from the start, without controls, take about {clock(seconds)} and "
        f"{disk / 1e9:.1f} GB of disk, where {caches.free_bytes(run.path) / 1e9:.1f} GB are free. "
        "Nothing was written."
    )


def _epoch_seconds(task: Task, cluster: Cluster, config: Config) -> tuple[float, float]:
    step, batches = task.step(cluster, config), task.batches(np.random.default_rng(0))
    # Quick steps are timed several at once, so that their input is loaded ahead as it is in training.
    some = batches[: 1 if task.memory else 16]
    start, each = _seconds(lambda: run_epoch(task, step, some, config.accumulate, "Timing"))
    return start, each * len(batches) / len(some)
