"""A network's present stage as work for the loop: its batches, their loss and its memory plan."""

from collections.abc import Callable
from functools import partial

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from ciffnet.data import batches
from ciffnet.data.alignment import source_weights
from ciffnet.data.batches import Batch, class_weights
from ciffnet.data.diagnoses import allowed_classes
from ciffnet.data.feed import Shard, feed
from ciffnet.data.sources import Source
from ciffnet.data.splits import Split
from ciffnet.models.network import Network, is_backbone
from ciffnet.models.stage import Stage
from ciffnet.runtime.cluster import Cluster
from ciffnet.runtime.scoring import metadata_of
from ciffnet.training.step import Step, gather_pool
from ciffnet_support.terminal import progress
from tfrecords_tools import metadata
from tfrecords_tools.labels import Positive


def training_rows(stage: Stage, split: Split) -> np.ndarray:
    return split.train if stage.whole_patients else split.single_images


class Task:
    """Trains on `rows` of `table`. For a stage on cached features, `source` holds those.

    Attributes:
        per_row: What a batch gets for each primary beside its label, for all rows of the table.
        roles: Which of a batch's `primary` and `context` are loaded.
        memory: The plan, where the step passes a gradient through a backbone.
    """

    def __init__(
        self,
        network: Network,
        source: Source,
        rows: np.ndarray,
        table: pd.DataFrame,
        cluster: Cluster,
        positive: Positive = "melanoma",
    ) -> None:
        self.network, self.source, self.cluster = network, source, cluster
        config, kind, labels = (
            cluster.resolve(network.config),
            network.stage.batches,
            table["target"].to_numpy(),
        )
        self.config, self.calls = config, cluster.backbone_calls(config)
        partners = np.arange(len(rows) * (kind == "pairs")) % 2  # Half of them are positive.
        self.class_weights = class_weights(
            np.append(labels[rows], partners), config, kind != "patient groups"
        )
        self.roles = ["primary", "context"] if network.uses_context else ["primary"]
        images = {"primary": config.batch_size, "context": config.batch_size * config.context}
        self.mixes = bool(config.mixup) and kind == "images"
        self.metadata = metadata_of(table, config)
        self.per_row: Batch = {}
        if not network.stage.whole_patients and (config.extra_weights or config.align_sources):
            self.per_row["weight"] = source_weights(rows, table, config)
        if "diagnosis" in network.stage.needs:
            self.per_row["diagnosis"] = allowed_classes(table, positive)
        self._draw: Callable[[np.random.Generator], list[Batch]]
        if kind == "patient groups":
            if network.uses_context and len(network.extractors) == 1:
                self.roles = ["context"]  # The primaries are in the pool, so they need no pass of their own.
            packing = config.model_copy(update={"shared_extractor": self.roles == ["context"]})
            shape = batches.batch_shape(rows, table["patient"].to_numpy(), packing)
            images = dict(zip(images, shape, strict=True))
            self._draw = partial(batches.packed_groups, rows, table, shape, config)
        elif network.uses_context:
            self._draw = partial(batches.with_siblings, rows, table, config)
        elif kind == "pairs":
            self.roles, images["partner"] = ["primary", "partner"], config.batch_size
            self._draw = partial(batches.pairs, rows, labels, config)
        else:
            self._draw = partial(batches.single_images, rows, labels, config)
        passes = [cluster.share(images[role]) for role in self.roles]
        self.memory = self.calls.fit_in_memory(network, passes) if network.trains_a_backbone else None

    def batches(self, rng: np.random.Generator) -> list[Batch]:
        """Draw one epoch."""
        drawn = self._draw(rng)
        for batch in drawn:
            batch |= {name: values[batch["primary"]] for name, values in self.per_row.items()}
            for role in self.roles if self.config.metadata else ():
                known = self.metadata[batch[role]]
                batch[f"{role}_metadata"] = metadata.dropped(known, self.config.metadata_dropout, rng)
            if self.mixes:
                batch["mix"] = rng.beta(self.config.mixup, self.config.mixup, len(batch["label"])).astype(
                    np.float32
                )
        return drawn

    def is_warm_up(self, epoch: int) -> bool:
        return self.network.trains_a_backbone and epoch < self.network.stage.warmup_epochs

    def step(self, warm_up: bool = False) -> Step:
        network = self.network
        parts = {name: p for name, p in network.trained_parts.items() if not (warm_up and is_backbone(name))}

        def through(backbone: keras.Model, images: tf.Tensor) -> tf.Tensor:
            return (self.calls.train if backbone in parts.values() else self.calls.predict)(backbone, images)

        loss = partial(self._loss, through)
        rate = self.config.learning_rates[network.phase - 1]
        return Step(self.cluster, parts, loss, rate, network.stage.rate_factors, self.config)

    def _loss(self, backbone_call: Callable[..., tf.Tensor], shard: Shard) -> tf.Tensor:
        network = self.network

        def given(name: str) -> tf.Tensor:
            """In mixup, each image is mixed with the one before it."""
            if not self.mixes:
                return shard[name]
            own = tf.reshape(shard["mix"], [-1] + [1] * (len(shard[name].shape) - 1))
            return own * shard[name] + (1 - own) * tf.roll(shard[name], 1, 0)

        def vectors(role: str) -> tf.Tensor:
            x = given(role)
            if network.stage.batches != "cached features":
                x = network.encode(x, role, True, backbone_call)
            return tf.concat([x, given(f"{role}_metadata")], -1) if self.config.metadata else x

        def loss_on(batch: Shard) -> tf.Tensor:
            return network.stage.loss(self.config, batch, outputs, self.class_weights) * batch.get(
                "weight", 1.0
            )

        if network.stage.forward:
            outputs = network.stage.forward(network, shard, backbone_call)
        else:
            pool = gather_pool(vectors("context")) if "context" in self.roles else None
            primary = vectors("primary") if "primary" in self.roles else tf.gather(pool, shard["slot"])
            outputs = network.classify(primary, pool, shard.get("index"), training=True)
        if not self.mixes:
            return loss_on(shard)
        partners = {name: tf.roll(shard[name], 1, 0) for name in ("label", *self.per_row)}
        return shard["mix"] * loss_on(shard) + (1 - shard["mix"]) * loss_on(partners)

    def run_epoch(
        self,
        step: Step,
        planned: list[Batch],
        label: str,
        hooks: keras.callbacks.CallbackList | None = None,
        rates: np.ndarray | None = None,
    ) -> float:
        """Train on each batch once, at its rate in `rates` if given. Return the real primaries' mean loss."""
        accumulate, counts = self.config.accumulate, np.array([batch["real"].sum() for batch in planned])
        update = np.arange(len(planned)) // min(accumulate, len(planned))
        together = np.bincount(update, counts).astype(np.float32)[update]  # the primaries in a batch's update
        shares = ({**batch, "real": batch["real"] / n} for batch, n in zip(planned, together, strict=True))
        loaded = feed(shares, self.source, self.roles, self.cluster.local, self.cluster.replicas)
        total, pending = 0.0, 0.0
        with progress(label, len(planned)) as advance:
            for n, shards in enumerate(loaded):
                if rates is not None:
                    step.adam.learning_rate.assign(rates[n])
                if hooks:
                    hooks.on_train_batch_begin(n)
                loss = step(shards, update=(n + 1) % accumulate == 0 or n + 1 == len(planned)) * together[n]
                total += float(pending)  # Reading one step behind means that a GPU never waits for Python.
                pending = loss
                if hooks:
                    hooks.on_train_batch_end(n, {"loss": (total + float(loss)) / counts[: n + 1].sum()})
                if not np.isfinite(total):
                    break
                advance(1)
        step.average_statistics()
        return float((total + float(pending)) / counts.sum())
