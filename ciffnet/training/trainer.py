"""One stage of one fold, from the files that earlier stages left to the files that it leaves."""

import copy
import gc
import shutil
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import keras
import numpy as np
import pandas as pd

from ciffnet.data.alignment import Aligned
from ciffnet.data.batches import class_weights
from ciffnet.data.cache import FeatureCache, cached_form, view_count
from ciffnet.data.context import BLACK
from ciffnet.data.sources import Arrays, Images, Source, WithMasks, stored_inputs
from ciffnet.data.splits import Split, all_rows, with_masks
from ciffnet.evaluation.metrics import auc, shown
from ciffnet.models import architectures
from ciffnet.models.network import Network
from ciffnet.models.stage import TrainingSet
from ciffnet.runs import folder, networks, weights
from ciffnet.runs.folder import Run
from ciffnet.runtime import allocator
from ciffnet.runtime.encoding import Reader
from ciffnet.runtime.engines.base import Engine
from ciffnet.runtime.passes import Passes
from ciffnet.training.curves import plot_history
from ciffnet.training.loop import Loop
from ciffnet.training.steps import SharedSteps
from ciffnet.training.tasks import Task, cached_source, sampler_for, training_rows
from ciffnet.training.validation import MaskValidator, Validator
from ciffnet_support.atomic import atomic_write, write_json, write_text
from ciffnet_support.errors import RunError
from ciffnet_support.terminal import note
from tfrecords_tools.delimited import to_csv
from tfrecords_tools.folds import split_groups
from tfrecords_tools.metadata import dropped
from tfrecords_tools.records import Records
from tfrecords_tools.schema import file_sha256

_MOST_STARTING_VALUES = 80_000_000  # A stage starts from as many cached views as stay under this.


class Trainer:
    """Trains the stages of a run's folds. Each starts from files, so a restart changes nothing."""

    def __init__(self, run: Run, records: Records, extras: Sequence[Records], engine: Engine) -> None:
        self.run, self.config, self.engine = run, engine.resolve(run.config), engine
        self.sets, self.table = [records, *extras], all_rows(records, extras)
        if engine.chief:
            with engine.building():
                networks.store_backbone(run)
        engine.exchange()
        self.spec = networks.read_spec(run)
        self.passes, self.shared_steps = Passes(engine, self.config), SharedSteps(engine)
        self.images = stored_inputs(self.sets, self.config)
        self.cache = FeatureCache(run.cache, self.config, engine.chief, engine.exchange)
        self.caches_maps = self.config.freeze_backbone and not self.config.on_features
        self._backbone_identity = (
            self.spec.scaling,
            self.spec.depths,
            self.spec.pooling,
            self.caches_maps and file_sha256(run.backbone_weights),
        )

    @cached_property
    def _frozen_backbone(self) -> keras.Model:
        with self.engine.building(self.config.precision):
            return networks.starting_backbone(self.run)

    @cached_property
    def source(self) -> Source:
        """What extractors are given: images, or a frozen backbone's maps, which all folds share."""
        if not self.caches_maps:
            return self.images
        shape, dtype = cached_form(self.spec.output_shape, self.config)

        def stream(images: Images, *arguments: Any) -> Any:
            """The backbone is built only for a cache that is not there yet."""
            encode = self.passes.maps(self._frozen_backbone, averaged=shape != self.spec.output_shape)
            return Reader(self.engine, images, self.config.batch_size).stream(encode, *arguments)

        parts, start = [], 0
        for records in self.sets:
            images = Images([records], self.spec.size, self.config)
            rows = np.append(np.arange(len(records)), BLACK)
            identity = "maps", records.fingerprint, self._backbone_identity
            label = f"Caching the frozen backbone's maps of {records.path.name}"
            maps = self.cache.views(identity, rows, partial(stream, images), shape, dtype, label)
            if records is self.sets[0] and isinstance(self.images, Images):
                self.images.known_checksums |= images.known_checksums
            parts.append((np.where(rows == BLACK, BLACK, rows + start), maps))
            start += len(records)
        return Arrays(parts)

    def train(self, fold: int, phase: int, split: Split, callbacks: Sequence[Any] = ()) -> None:
        if not architectures.find(self.config.architecture).stages_for(self.config)[phase - 1].trains:
            return self._repeat(fold, phase)
        self._train(fold, phase, split, callbacks)
        gc.collect()
        allocator.release_memory()

    def forget_steps(self, phase: int) -> None:
        """Free what a phase keeps for the next fold, where there is none."""
        if not self.shared_steps.forget(phase):  # Clearing would make TensorFlow optimise kept graphs again.
            keras.backend.clear_session(free_memory=False)
        gc.collect()
        allocator.release_memory()

    def _repeat(self, fold: int, phase: int) -> None:
        if self.engine.chief:
            with atomic_write(self.run.phase(fold, phase)) as draft:
                left_out = shutil.ignore_patterns(folder.CURVES)
                shutil.copytree(self.run.phase(fold, phase - 1), draft, ignore=left_out)
                no_epochs = dict.fromkeys(("epochs", "epochs_trained", "chosen_epoch"), 0)
                write_json(draft / folder.SUMMARY, (self.run.summary(fold, phase - 1) or {}) | no_epochs)
                write_text(draft / folder.HISTORY, "epoch\n")
        self.engine.exchange()
        note(
            f"Fold {fold} phase {phase} has nothing more to train, and keeps the result of phase {phase - 1}."
        )

    def _train(self, fold: int, phase: int, split: Split, callbacks: Sequence[Any]) -> None:
        source = self.source
        with self.engine.building(self.config.precision):
            keras.utils.set_random_seed(
                int(np.random.default_rng([self.config.seed, fold, phase]).integers(2**31))
            )
            network = networks.load_network(self.run, fold, phase - 1)
            network.config = self.config
            if self.config.weights != "none":
                network.pretrained = lambda: networks.starting_backbone(self.run).get_weights()
            network.grow()
            inherited = networks.inherit(network, self.run, fold)
        stage = network.stage
        own = with_masks(split, self.table) if stage.segment else split
        rows = training_rows(stage, own)
        sampler = sampler_for(network, rows, self.table)
        steps = self.shared_steps.starting_from(network, sampler.roles)
        network = steps.network
        if self.config.align_sources and rows.max() >= len(self.sets[0]):
            source = Aligned(source, np.union1d(rows, split.train), self.table)
        validator = Validator(network, self.passes, source, self.images, self.table)
        segmenter = None
        if stage.segment:
            source = WithMasks(source, self.sets, self.config)
            segmenter = MaskValidator(network, self.passes, source)
        vectors = self._cached_vectors(fold, rows, validator) if sampler.cached_features else None
        if vectors is not None:
            source = cached_source(steps, np.append(rows, BLACK), vectors, len(self.sets[0]))
        task = Task(steps, sampler, source, self.sets[0].manifest.positive)
        if start := stage.restart if inherited else stage.start:
            start(network, self._training_set(task, validator, vectors))
        validate = (lambda: (segmenter or validator).losses(own.validation)) if len(own.validation) else None
        monitor = split.monitor if validate else "train"
        loop = Loop(task, validate, fold, self.run.checkpoint(fold, phase))
        if steps.memory and loop.epochs:
            note(f"{loop.label}: {steps.memory.words}; about {steps.memory.gb:.1f} GB at the peak.")
        history = loop.run(
            self._whole_model(network) if callbacks and stage.scores else keras.Model(), callbacks
        )
        arrays = weights.snapshot(loop.trained)
        digest = weights.digest(arrays)
        if len(set(self.engine.exchange(int(digest[:15], 16)))) > 1:
            raise RunError(
                f"{loop.label}: the workers' weights differ. Do they have the same flags and records?"
            )
        predictions, attention = validator.out_of_fold(split.held_out, fold) if stage.scores else (None, {})
        summary = {
            "epochs": loop.epochs,
            "epochs_trained": len(history),
            "chosen_epoch": loop.chosen_epoch,
            "monitor": monitor,
            "auc": None if predictions is None else auc(predictions["label"], predictions["target"]),
            "training_auc": validator.training_auc(rows)
            if stage.scores and not sampler.whole_patients
            else None,
            "engine": self.engine.name,
            "devices": self.engine.device_names,
            "replicas": self.engine.replicas,
            **self.config.model_dump(include={"precision", "xla", "memory_gb"}),
            "memory_plan": steps.memory.words if steps.memory else None,
            "weights_digest": digest,
        }
        found = [f"AUC {shown(summary['auc'], 4)}"] * stage.scores
        if segmenter:
            summary |= {
                "dice": segmenter.dice(own.held_out),
                "masks": len(own.held_out),
                "scores": stage.scores,
            }
            found.append(f"Dice {shown(summary['dice'], 4)}")
        if self.engine.chief:
            with atomic_write(self.run.phase(fold, phase)) as draft:
                weights.save(draft / folder.WEIGHTS, arrays)
                if attention:
                    weights.save(draft / folder.ATTENTION, attention)
                if predictions is not None:
                    write_text(draft / folder.PREDICTIONS, to_csv(predictions))
                write_text(draft / folder.HISTORY, to_csv(pd.DataFrame(history or {"epoch": []})))
                plot_history(history, loop.label, loop.chosen_epoch, monitor, draft / folder.CURVES)
                write_json(draft / folder.SUMMARY, summary)
                self.run.set_aside(fold, phase)
        self.engine.exchange()
        note(
            f"{loop.label} is done: epoch {loop.chosen_epoch} kept, held-out {' and '.join(found)}, "
            f"weights {digest[:12]}."
        )

    def _cached_vectors(self, fold: int, rows: np.ndarray, validator: Validator) -> np.ndarray:
        """Of shape (views, rows, features), with the black image's after the last row's."""
        network = validator.network
        earlier = [(self.run.summary(fold, n) or {})["weights_digest"] for n in range(1, network.phase)]
        identity = "vectors", self.sets[0].fingerprint, fold, earlier, self._backbone_identity
        shape, cached = (len(network.extractors), network.features), np.append(rows, BLACK)
        label = f"Fold {fold}: caching features"
        return self.cache.views(identity, cached, validator.encoder.stream, shape, np.float32, label)[:, :, 0]

    def _training_set(self, task: Task, validator: Validator, vectors: np.ndarray | None) -> TrainingSet:
        """What a stage sets its first weights from. `vectors` are its cached ones, if it has a cache."""
        network, rows = task.network, task.sampler.rows

        def encoded() -> np.ndarray:
            room = _MOST_STARTING_VALUES // (len(rows) * network.features)
            views = (
                min(view_count(self.config), max(room, 1)) if self.caches_maps and self.config.probe else 1
            )
            found = np.empty((views if vectors is None else 1, len(rows), network.vector_size), np.float32)
            rng = np.random.default_rng(0)
            for view, own in enumerate(found):
                if vectors is None:
                    own[:, : network.features] = validator.encoder(rows, "Standardising", view)[:, 0]
                else:
                    own[:, : network.features] = vectors[-1, :-1]
                if self.config.metadata:
                    own[:, network.features :] = dropped(
                        task.metadata[rows], self.config.metadata_dropout, rng
                    )
            return found

        labels, balanced = validator.labels[rows], self.config.imbalance in ("weights", "oversample")
        by_source = task.per_row.get("weight", np.ones(len(self.table)))[rows]
        return TrainingSet(
            inputs=lambda: task.source.take(rows, 0 * rows),
            vectors=encoded,
            labels=labels,
            weights=np.take(class_weights(labels, self.config), labels) * by_source,
            groups=split_groups(self.table.iloc[rows]),
            positive_share=self.config.positive_share if balanced else labels.mean(),
            positive=self.sets[0].manifest.positive,
        )

    def _whole_model(self, network: Network) -> keras.Model:
        """The model from images to scores, with the backbone that a run on cached maps leaves out."""
        if self.caches_maps:
            network = copy.copy(network)
            network.parts = {"backbone": self._frozen_backbone, **network.parts}
        return network.compose()
