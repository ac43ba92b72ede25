"""Scoring a network in training: the validation loss, and the out-of-fold predictions with their controls."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import tensorflow as tf
from scipy.special import expit

from ciffnet.data.batches import class_weights
from ciffnet.data.context import EMPTY, other_contexts, ring
from ciffnet.data.sources import Images, Source, Vectors
from ciffnet.evaluation.metrics import auc
from ciffnet.models.loss import lesion_loss
from ciffnet.models.network import Network
from ciffnet.runs import folder
from ciffnet.runtime.cluster import Cluster
from ciffnet.runtime.scoring import Encoder, Scorer, encode_all, metadata_of, with_black, with_metadata

_TRAINING_SAMPLE = 500  # of each class, for the training AUC


class Validator:
    """Scores rows as `predict` would. A stage on cached features cannot change the vectors, so keeps them."""

    def __init__(
        self,
        network: Network,
        cluster: Cluster,
        source: Source,
        images: Images | Vectors,
        table: pd.DataFrame,
    ) -> None:
        self.network, self.config, self.images, self.table = network, network.config, images, table
        self.fixed = network.stage.batches == "cached features"
        calls = cluster.backbone_calls(self.config)
        self.encoder = Encoder(
            cluster, lambda x: encode_all([network], x, calls)[0], source, self.config.batch_size
        )
        self.scorer = Scorer(network)
        self.labels, self.metadata = table["target"].to_numpy(), metadata_of(table, self.config)
        self._kept: dict[bytes, np.ndarray] = {}

    def _vectors(self, rows: np.ndarray) -> np.ndarray:
        if not (self.fixed and rows.tobytes() in self._kept):
            encoded = with_black(rows, self.network)
            self._kept = {rows.tobytes(): with_metadata(self.encoder(encoded), self.metadata[encoded])}
        return self._kept[rows.tobytes()]

    def _index(self, rows: np.ndarray) -> np.ndarray:
        if not self.network.uses_context:
            return np.full((len(rows), 1), EMPTY, np.int32)
        patient, lesion = (self.table[name].to_numpy()[rows] for name in ("patient", "lesion"))
        return ring(patient, lesion, self.images.checksums(rows), self.config.context)

    def _logits(self, rows: np.ndarray) -> np.ndarray:
        return self.scorer(self._vectors(rows), self._index(rows)).logit

    def losses(self, rows: np.ndarray) -> dict[str, float]:
        logits, labels = self._logits(rows), self.labels[rows]
        each = lesion_loss(labels, logits, class_weights(labels, self.config), self.config.focal_exponent)
        score = auc(labels, logits) if np.isfinite(logits).all() else None
        return {"val_loss": float(np.mean(each)), "val_auc": float("nan") if score is None else score}

    def training_auc(self, rows: np.ndarray) -> float | None:
        rng = np.random.default_rng(0)
        sample = np.concatenate(
            [rng.permutation(rows[self.labels[rows] == y])[:_TRAINING_SAMPLE] for y in (0, 1)]
        )
        return auc(self.labels[sample], self._logits(sample))

    def out_of_fold(self, rows: np.ndarray, seed: int) -> tuple[pd.DataFrame, dict[str, np.ndarray]]:
        """The predictions, also with other contexts, which cost only the head; and who attended to whom."""
        vectors, index = self._vectors(rows), self._index(rows)
        scores = self.scorer(vectors, index)
        columns, attention = {"target": expit(scores.logit)}, {}
        if self.network.uses_context:
            others = other_contexts(index, self.table["patient"].to_numpy()[rows], self.config.context, seed)
            columns |= {name: expit(self.scorer(vectors, other).logit) for name, other in others.items()}
            siblings = np.where(index == EMPTY, EMPTY, rows[index])
            attention = {"rows": rows, "siblings": siblings, "weights": scores.attention}
        return folder.out_of_fold(self.table.iloc[rows], **columns), attention


class MaskValidator:
    """Judges a stage that segments by its mean Dice. `source` gives images with their masks."""

    def __init__(
        self, network: Network, segment: Callable[..., tf.Tensor], cluster: Cluster, source: Source
    ) -> None:
        calls = cluster.backbone_calls(network.config)

        def dice(images: tf.Tensor) -> tf.Tensor:
            found = tf.cast(segment(network, images[..., :3], calls.predict) > 0, tf.float32)
            true = tf.round(images[..., 3])
            shared, both = (tf.reduce_sum(x, (1, 2)) for x in (found * true, found + true))
            return tf.where(both > 0, 2 * shared / both, 1)

        self.encoder = Encoder(cluster, dice, source, network.config.batch_size)

    def dice(self, rows: np.ndarray) -> float | None:
        return float(self.encoder(rows, "Segmenting").mean()) if len(rows) else None

    def losses(self, rows: np.ndarray) -> dict[str, float]:
        return {"val_loss": 1 - (self.dice(rows) or 0)}
