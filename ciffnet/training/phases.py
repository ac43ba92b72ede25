"""One phase of one fold, from the files that earlier phases left to the files that it leaves."""

import gc
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from filelock import FileLock

from ciffnet import runs
from ciffnet.data.context import BLACK
from ciffnet.data.sources import Arrays, Images, Source
from ciffnet.evaluation.metrics import auc
from ciffnet.inference import weights
from ciffnet.inference.scoring import Encoder
from ciffnet.models.backbones import fetch_backbone
from ciffnet.models.network import Network
from ciffnet.runs import Run
from ciffnet.runtime import process
from ciffnet.runtime.cluster import Cluster
from ciffnet.training import tasks
from ciffnet.training.caches import cached_shape, cached_views
from ciffnet.training.curves import plot_history
from ciffnet.training.judge import Judge
from ciffnet.training.loop import Loop, Task
from ciffnet.training.split import Split, all_rows
from tfrecords_tools.atomic import whole, write_json, write_text
from tfrecords_tools.delimited import to_csv
from tfrecords_tools.errors import RunError
from tfrecords_tools.records import Records
from tfrecords_tools.schema import file_sha256
from tfrecords_tools.terminal import note


def store_backbone(run: Run) -> None:
    """Fetch the starting weights once, so that every fold and every later command has the same."""
    config = run.config
    with FileLock(runs.lock_path(run.path, "run")):
        if not run.backbone_spec.exists():
            keras.utils.set_random_seed(config.seed)
            backbone, spec = fetch_backbone(config.backbone, config.weights, config.size or 0)
            if config.weights != "none" or config.freeze_backbone:
                weights.save(run.backbone_weights, weights.snapshot({"backbone": backbone.weights}))
            write_json(run.backbone_spec, spec.model_dump())


class Trainer:
    """Trains the phases of a run's folds. Each starts from files, so a restart changes nothing."""

    def __init__(self, run: Run, records: Records, extra: Records | None, cluster: Cluster) -> None:
        self.run, self.config, self.cluster, self.records = run, cluster.resolve(run.config), cluster, records
        self.sets = [records, extra] if extra else [records]
        self.table = all_rows(records, extra)
        self.target = self.table["target"].to_numpy()
        if cluster.chief:
            store_backbone(run)
        cluster.exchange()
        self.spec = weights.read_spec(run)
        self.images = Images(self.sets, self.spec.size, self.config)

    @cached_property
    def _backbone_identity(self) -> object:
        return (
            (self.spec.scaling, file_sha256(self.run.backbone_weights))
            if self.config.freeze_backbone
            else None
        )

    @cached_property
    def source(self) -> Source:
        """What extractors are given: images, or a frozen backbone's maps, which all folds share."""
        if not self.config.freeze_backbone:
            return self.images
        with_backbone: list[keras.Model] = []
        parts, start = [], 0
        for records in self.sets:

            def encoder(records: Records = records) -> Encoder:
                with self.cluster.strategy.scope(), weights.precision(self.config.precision):
                    with_backbone[:] = with_backbone or [weights.starting_backbone(self.run)]
                calls = self.cluster.backbone_calls(self.config)

                def encode(images: tf.Tensor) -> tf.Tensor:
                    maps = tf.cast(calls.predict(with_backbone[0], images), tf.float32)
                    return tf.reduce_mean(maps, (1, 2), keepdims=True) if self.config.only_averages else maps

                images = Images([records], self.spec.size, self.config)
                return Encoder(self.cluster, encode, images, self.config.batch_size)

            rows = np.append(np.arange(len(records)), BLACK)
            identity = "maps", records.fingerprint, self._backbone_identity
            label = f"Caching the frozen backbone's maps of {records.path.name}"
            maps = cached_views(
                self.run.cache,
                identity,
                rows,
                encoder,
                cached_shape(self.spec, self.config),
                np.float16,
                self.cluster,
                self.config,
                label,
            )
            parts.append((np.where(rows == BLACK, BLACK, rows + start), maps))
            start += len(records)
        return Arrays(parts)

    def train(self, fold: int, phase: int, split: Split, callbacks: Sequence[Any] = ()) -> None:
        self._train(fold, phase, split, callbacks)
        keras.backend.clear_session(free_memory=False)
        gc.collect()
        process.release_memory()

    def _train(self, fold: int, phase: int, split: Split, callbacks: Sequence[Any]) -> None:
        source = self.source
        network = self._network(fold, phase)
        judge = Judge(network, self.cluster, source, self.images, self.table, fixed=phase == 2)
        task = self.task(network, fold, phase, split, judge)
        if len(split.watch):
            task.watch = lambda: judge.losses(split.watch)
        loop = Loop(task, self.cluster, self.config, fold, self.run.checkpoint(fold, phase))
        if task.memory and self.config.epochs[phase - 1]:
            note(f"{loop.label}: {task.memory.words}; about {task.memory.gb:.1f} GB at the peak.")
        history = loop.run(callbacks)
        arrays = weights.snapshot(weights.weights_of(task.parts))
        digest = weights.digest(arrays)
        if len(set(self.cluster.exchange(int(digest[:15], 16)))) > 1:
            raise RunError(
                f"{loop.label}: the workers' weights differ. Do they have the same flags and records?"
            )
        predictions, attention = judge.out_of_fold(split.held_out, fold)
        summary = {
            "epochs": len(history),
            "chosen_epoch": loop.chosen_epoch,
            "monitor": split.monitor,
            "auc": auc(predictions["label"], predictions["target"]),
            "training_auc": judge.training_auc(split.first_phase) if phase == 1 else None,
            "replicas": self.cluster.replicas,
            **self.config.model_dump(include={"precision", "xla", "memory_gb"}),
            "memory_plan": task.memory.words if task.memory else None,
            "weights_digest": digest,
        }
        if self.cluster.chief:
            with whole(self.run.phase(fold, phase)) as draft:
                weights.save(draft / runs.WEIGHTS, arrays)
                if attention:
                    weights.save(draft / runs.ATTENTION, attention)
                write_text(draft / runs.PREDICTIONS, to_csv(predictions))
                write_text(
                    draft / runs.HISTORY,
                    to_csv(pd.DataFrame(history, columns=None if history else ["epoch"])),
                )
                plot_history(history, loop.label, loop.chosen_epoch, split.monitor, draft / runs.CURVES)
                write_json(draft / runs.SUMMARY, summary)
                self.run.set_aside(fold, phase)
        self.cluster.exchange()
        shown = "undefined" if summary["auc"] is None else f"{summary['auc']:.4f}"
        note(
            f"{loop.label} is done: epoch {loop.chosen_epoch} kept, held-out AUC {shown}, "
            f"weights {digest[:12]}."
        )

    def _network(self, fold: int, phase: int) -> Network:
        seed = int(np.random.default_rng([self.config.seed, fold, phase]).integers(2**31))
        with self.cluster.strategy.scope(), weights.precision(self.config.precision):
            keras.utils.set_random_seed(seed)
            if phase == 1:
                backbone = None if self.config.freeze_backbone else weights.starting_backbone(self.run)
                return Network(self.config, self.spec, backbone)
            network = weights.load_network(self.run, fold, phase - 1)
            network.config = self.config
            network.grow(phase)
            return network

    def task(self, network: Network, fold: int, phase: int, split: Split, judge: Judge) -> Task:
        config = self.config
        if phase == 3:
            return tasks.third_phase(network, self.source, split.train, self.table, self.cluster)
        if phase == 1:
            classifier = network.parts["classifier"]
            if config.freeze_backbone:  # its features will hardly move, so their statistics can be fixed now
                classifier.get_layer("standardise").adapt(
                    judge.encoder(split.first_phase, "Standardising")[:, 0]
                )
            balanced = config.imbalance in ("weights", "oversample")
            share = config.positive_share if balanced else self.target[split.first_phase].mean()
            classifier.get_layer("logit").bias.assign([np.log(share / (1 - share))])
            return tasks.first_phase(network, self.source, split.first_phase, self.table, self.cluster)
        rows = np.append(split.train, BLACK)
        extractor = (
            (self.run.summary(fold, 1) or {})["weights_digest"],
            self.spec.scaling,
            self._backbone_identity,
        )
        identity = "vectors", self.records.fingerprint, extractor
        label = f"Fold {fold}: caching features"
        vectors = cached_views(
            self.run.cache,
            identity,
            rows,
            lambda: judge.encoder,
            (1, self.spec.map_shape[-1]),
            np.float32,
            self.cluster,
            config,
            label,
        )[:, :, 0]
        network.parts["head"].get_layer("standardise").adapt(vectors[-1, :-1])
        return tasks.second_phase(network, Arrays([(rows, vectors)]), split.train, self.table)
