"""Scoring a network during training: the validation loss, and the out-of-fold predictions."""

import numpy as np
import pandas as pd
from scipy.special import expit

from ciffnet.data.loading import Source
from ciffnet.data.sampling import class_weights
from ciffnet.data.siblings import EMPTY, Siblings
from ciffnet.data.splits import with_unlabelled_siblings
from ciffnet.evaluation.metrics import auc
from ciffnet.inference.predictor import with_black, with_metadata
from ciffnet.models.losses import lesion_loss_of, weight_of_class
from ciffnet.models.network import Network
from ciffnet.runs import folder
from ciffnet.training.data import TrainingData

TRAINING_SAMPLE = 500  # of each class, for the training AUC


class Validator:
    """Scores the labelled rows of whole patients as `predict` would, beside their unlabelled ones.

    Args:
        data: The run's data.
        network: The network, whose weights may change between calls.
        source: What its extractors take.
        has_frozen_extractor: Whether the vectors cannot change, and so may be kept from one call to the next.
        offsets: What is added to each row's logit in validation, so that it is as if phase 1 had not seen it.
    """

    def __init__(
        self,
        data: TrainingData,
        network: Network,
        source: Source,
        has_frozen_extractor: bool,
        offsets: np.ndarray,
    ) -> None:
        self.data, self.network, self.source, self.config = data, network, source, data.config
        self.labels, self._lesion_loss = data.table["target"].to_numpy(), lesion_loss_of(data.config)
        self._keeps_vectors, self.offsets = has_frozen_extractor, offsets
        self._indices: dict[bytes, np.ndarray] = {}
        self._kept: dict[bytes, np.ndarray] = {}

    def with_context(self, rows: np.ndarray) -> np.ndarray:
        """Return the rows, followed by the unlabelled siblings that the network takes."""
        return with_unlabelled_siblings(rows, self.data.table) if self.network.uses_context else rows

    def logits(self, rows: np.ndarray) -> np.ndarray:
        score, whole = self.data.predictor.scorer(self.network), self.with_context(rows)
        logits = score(self._vectors(whole), self._sibling_index(whole)).logit
        return np.asarray(logits[: len(rows)] + self.offsets[rows])

    def siblings_of(self, rows: np.ndarray) -> np.ndarray:
        """Return the row numbers of each row's siblings in validation, with EMPTY in the other slots."""
        whole = self.with_context(rows)
        index = self._sibling_index(whole)[: len(rows)]
        return np.where(index == EMPTY, EMPTY, whole[index])

    def _sibling_index(self, rows: np.ndarray) -> np.ndarray:
        """To save time, each lesion has only as many siblings in validation as in training."""
        if rows.tobytes() not in self._indices:
            self._indices[rows.tobytes()] = self._index(rows, self.config.context)
        return self._indices[rows.tobytes()]

    def loss(self, rows: np.ndarray, logits: np.ndarray) -> float:
        labels = self.labels[rows]
        each = self._lesion_loss(labels, logits) * weight_of_class(labels, class_weights(labels, self.config))
        return float(np.mean(each))

    def logs_of(self, rows: np.ndarray, logits: np.ndarray) -> dict[str, float]:
        """Return `val_loss` and `val_auc`."""
        score = auc(self.labels[rows], logits) if np.isfinite(logits).all() else None
        return {"val_loss": self.loss(rows, logits), "val_auc": float("nan") if score is None else score}

    def training_auc(self, rows: np.ndarray) -> float | None:
        rng = np.random.default_rng(0)
        sample = np.concatenate(
            [rng.permutation(rows[self.labels[rows] == y])[:TRAINING_SAMPLE] for y in (0, 1)]
        )
        return auc(self.labels[sample], self.logits(sample))

    def out_of_fold(self, labelled: np.ndarray, seed: int) -> tuple[pd.DataFrame, dict[str, np.ndarray]]:
        """Return the predictions, also with other contexts, and the attention over siblings."""
        rows = self.with_context(labelled)
        vectors, limit = self._vectors(rows), self.config.scoring_context
        score = self.data.predictor.scorer(self.network)
        index = self._index(rows, limit)
        scores = score(vectors, index)
        columns, attention = {"target": expit(scores.logit)}, {}  # In a submission, `target` is the score.
        if self.network.uses_context:
            others = self._siblings(rows).controls(limit, seed)
            columns |= {name: expit(score(vectors, other).logit) for name, other in others.items()}
            siblings = np.where(index == EMPTY, EMPTY, rows[index])
            attention = {"rows": rows, "siblings": siblings, "weights": scores.attention}
        return folder.out_of_fold(self.data.table.iloc[rows], **columns).head(len(labelled)), attention

    def _vectors(self, rows: np.ndarray) -> np.ndarray:
        if (vectors := self._kept.get(rows.tobytes())) is None:
            encoded = with_black(rows, self.network)
            features = self.data.predictor.features(self.network, self.source, encoded)
            vectors = with_metadata(features, encoded, self.data.metadata)
        if self._keeps_vectors:
            self._kept[rows.tobytes()] = vectors
        return vectors

    def _siblings(self, rows: np.ndarray) -> Siblings:
        return self.data.stored.siblings(self.data.table, self.data.metadata, rows)

    def _index(self, rows: np.ndarray, limit: int) -> np.ndarray:
        if not self.network.uses_context:
            return np.full((len(rows), 1), EMPTY)
        return self._siblings(rows).index(limit)
