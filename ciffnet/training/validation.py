"""Scoring a network in training: the validation loss, and the out-of-fold predictions with their controls."""

import numpy as np
import pandas as pd
from keras import ops
from scipy.special import expit

from ciffnet.data.batches import class_weights
from ciffnet.data.siblings import EMPTY, other_contexts, values_of
from ciffnet.data.sources import Source, StoredSource
from ciffnet.evaluation.metrics import auc
from ciffnet.inference.encoding import Encoder, Reader
from ciffnet.inference.passes import Passes
from ciffnet.inference.scoring import Scorer, with_black, with_metadata
from ciffnet.layers.base import Tensor
from ciffnet.models.loss import lesion_loss
from ciffnet.models.network import Network
from ciffnet.runs import folder

_TRAINING_SAMPLE = 500  # of each class, for the training AUC


class Validator:
    """Scores rows as `predict` would. A stage on cached features cannot change the vectors, so keeps them."""

    def __init__(
        self,
        network: Network,
        passes: Passes,
        source: Source,
        stored: StoredSource,
        table: pd.DataFrame,
        metadata: np.ndarray,
    ) -> None:
        self.network, self.config, self.stored, self.table = network, network.config, stored, table
        self.fixed = network.stage.sampler.cached_features
        self.passes, self.encoder = passes, Encoder(passes, network, source)
        self.labels, self.metadata = table["target"].to_numpy(), metadata
        self._kept: dict[bytes, np.ndarray] = {}

    def _vectors(self, rows: np.ndarray) -> np.ndarray:
        if not (self.fixed and rows.tobytes() in self._kept):
            encoded = with_black(rows, self.network)
            self._kept = {
                rows.tobytes(): with_metadata(self.encoder(encoded), values_of(encoded, self.metadata))
            }
        return self._kept[rows.tobytes()]

    def _index(self, rows: np.ndarray) -> np.ndarray:
        count = self.config.context if self.network.uses_context else 0
        return self.stored.siblings(self.table, rows, count)

    def _logits(self, rows: np.ndarray) -> np.ndarray:
        return Scorer(self.passes, self.network)(self._vectors(rows), self._index(rows)).logit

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
        scorer = Scorer(self.passes, self.network)
        scores = scorer(vectors, index)
        columns, attention = {"target": expit(scores.logit)}, {}  # In a submission, `target` is the score.
        if self.network.uses_context:
            patient = self.table["patient"].to_numpy()[rows]
            others = other_contexts(index, patient, self.stored.checksums(rows), self.config.context, seed)
            columns |= {name: expit(scorer(vectors, other).logit) for name, other in others.items()}
            siblings = np.where(index == EMPTY, EMPTY, rows[index])
            attention = {"rows": rows, "siblings": siblings, "weights": scores.attention}
        return folder.out_of_fold(self.table.iloc[rows], **columns), attention


class MaskValidator:
    """Judges a stage that segments by its mean Dice. `source` gives images with their masks."""

    def __init__(self, network: Network, passes: Passes, source: Source) -> None:
        self.network, self.passes = network, passes
        self.reader = Reader(passes.engine, source, network.config.batch_size)

    def _each_dice(self, images: Tensor) -> Tensor:
        assert self.network.stage.segment
        logits = self.network.stage.segment(self.network, images[..., :3], self.passes.calls.predict)
        found, true = ops.cast(logits > 0, "float32"), ops.round(images[..., 3])
        shared, both = (ops.sum(x, (1, 2)) for x in (found * true, found + true))
        return ops.where(both > 0, 2 * shared / both, 1)

    def dice(self, rows: np.ndarray) -> float | None:
        if not len(rows):
            return None
        dice = self.passes.of(("dice", self.network.phase), self.network.parts, self._each_dice)
        return float(np.concatenate(list(self.reader.stream(dice, rows, 0 * rows, "Segmenting"))).mean())

    def losses(self, rows: np.ndarray) -> dict[str, float]:
        return {"val_loss": 1 - (self.dice(rows) or 0)}
