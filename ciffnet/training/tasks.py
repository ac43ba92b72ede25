"""What each phase trains, and on what (section III-G)."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import tensorflow as tf

from ciffnet.config import Config
from ciffnet.data import batches
from ciffnet.data.feed import Shard
from ciffnet.data.sources import Source
from ciffnet.models.loss import compound_loss, lesion_loss
from ciffnet.models.network import Network
from ciffnet.runtime.cluster import Cluster
from ciffnet.training.loop import Task
from ciffnet.training.step import whole_pool


def class_weights(target: np.ndarray, config: Config, sampled: bool = False) -> tuple[float, float]:
    """Weights that give positives `positive_share` of the loss, unless they are `sampled` to that share."""
    share, wanted = float(target.mean()), config.positive_share
    instead = config.imbalance == "oversample" and not sampled and share < wanted
    if (config.imbalance == "weights" or instead) and 0 < share < 1:
        return (1 - wanted) / (1 - share), wanted / share
    return 1.0, 1.0


def focal_gamma(config: Config) -> float:
    return config.focal_gamma if config.imbalance == "focal" else 0.0


def _loss(network: Network, weights: tuple[float, float]) -> Callable[..., tf.Tensor]:
    config, gamma = network.config, focal_gamma(network.config)

    def loss(shard: Shard, primary: tf.Tensor, pool: tf.Tensor | None = None) -> tf.Tensor:
        outputs = network.fuse(primary, pool, shard.get("index"), training=True)
        if not network.uses_context:
            return lesion_loss(shard["label"], outputs["logit"], weights, gamma)
        scored = shard["label"], outputs["logit"], shard["context_label"], outputs["context_logit"]
        return compound_loss(*scored, shard["index"], config.primary_weight, weights, gamma)

    return loss


def first_phase(
    network: Network, source: Source, rows: np.ndarray, table: pd.DataFrame, cluster: Cluster
) -> Task:
    """One extractor and a classifier, on single images."""
    config, target = network.config, table["target"].to_numpy()
    score = _loss(network, class_weights(target[rows], config, sampled=True))
    calls = cluster.backbone_calls(config)

    def loss(backbone_trains: bool) -> Callable[[Shard], tf.Tensor]:
        call = calls.train if backbone_trains else calls.predict
        return lambda shard: score(shard, network.encode(shard["primary"], "primary", True, call))

    return Task(
        phase=1,
        parts=network.trained_in(1),
        batches=partial(batches.single_images, rows, target, config),
        source=source,
        roles=["primary"],
        loss=loss(True),
        warm_loss=None if config.freeze_backbone else loss(False),
        factors={"backbone": config.backbone_rate, "neck": config.mksa_rate},
        memory=calls.fit_in_memory(network, [cluster.share(config.batch_size)]),
    )


def second_phase(network: Network, vectors: Source, rows: np.ndarray, table: pd.DataFrame) -> Task:
    """Fusion and both classifiers, on the frozen extractor's cached vectors."""
    config = network.config
    score = _loss(network, class_weights(table["target"].to_numpy()[rows], config, sampled=True))

    def loss(shard: Shard) -> tf.Tensor:
        return score(shard, shard["primary"], whole_pool(shard["context"]) if network.uses_context else None)

    roles = ["primary", "context"] if network.uses_context else ["primary"]
    plan, frozen = partial(batches.with_siblings, rows, table, config), network.parts["classifier"]
    return Task(2, network.trained_in(2), plan, vectors, roles, loss, frozen={"classifier": frozen})


def third_phase(
    network: Network, source: Source, rows: np.ndarray, table: pd.DataFrame, cluster: Cluster
) -> Task:
    """Everything, on patient groups in which each image passes once through each extractor."""
    config = network.config
    score = _loss(network, class_weights(table["target"].to_numpy()[rows], config))
    calls = cluster.backbone_calls(config)
    encode = partial(network.encode, training=True, through=calls.train)
    roles = ["primary"]
    if network.uses_context:
        roles = ["primary", "context"] if network.has_two_extractors else ["context"]

    def loss(shard: Shard) -> tf.Tensor:
        pool = whole_pool(encode(shard["context"], "context")) if "context" in roles else None
        primary = (
            encode(shard["primary"], "primary") if "primary" in roles else tf.gather(pool, shard["slot"])
        )
        return score(shard, primary, pool)

    packing = config.model_copy(update={"shared_extractor": roles == ["context"]})
    shape = batches.batch_shape(rows, table["patient"].to_numpy(), packing)
    return Task(
        3,
        network.trained_in(3),
        partial(batches.packed_groups, rows, table, shape, config),
        source,
        roles,
        loss,
        memory=calls.fit_in_memory(network, [cluster.share(shape[role == "context"]) for role in roles]),
    )
