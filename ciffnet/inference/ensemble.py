"""The networks of several folds, scoring a record set together."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy.special import expit

from ciffnet.data.context import EMPTY, ring
from ciffnet.data.sources import stored_inputs
from ciffnet.models.network import Network
from ciffnet.runtime.cluster import cluster
from ciffnet.runtime.scoring import Encoder, Scorer, encode_all, metadata_of, with_black, with_metadata
from tfrecords_tools.records import Records

_ROWS_AT_ONCE = 8192  # whole patients, of about this many images, have their vectors in memory


class Scored(NamedTuple):
    probability: np.ndarray
    siblings: np.ndarray  # each image's context, as places among the scored rows
    attention: np.ndarray


class Ensemble:
    """Averages probabilities over networks, and over the first `tta` flips and quarter turns."""

    def __init__(self, networks: Sequence[Network], records: Records, tta: int = 1) -> None:
        self.networks, self.records, self.tta = networks, records, tta
        config = networks[0].config
        self.images = stored_inputs([records], config)
        self.metadata = metadata_of(records.rows, config)
        self.scorers = [Scorer(network) for network in networks]
        calls = cluster().backbone_calls(config)
        self.encoder = Encoder(
            cluster(),
            lambda images: tf.concat(encode_all(networks, images, calls), axis=1),
            self.images,
            min(config.batch_size, len(records)),
        )

    def probabilities(self, context: int) -> np.ndarray:
        """Of all the records' rows."""
        patient = self.records.rows["patient"].to_numpy()
        starts = np.unique(np.searchsorted(patient, patient[::_ROWS_AT_ONCE]))
        parts = pairwise([*starts, len(patient)])
        return np.concatenate([self.score(np.arange(*part), context).probability for part in parts])

    def score(self, rows: np.ndarray, context: int) -> Scored:
        """Score `rows`, which are whole patients, each beside up to `context` siblings."""
        index = np.full((len(rows), 1), EMPTY, np.int32)
        with_context = [network for network in self.networks if network.uses_context]
        if with_context and context:
            patient, lesion = (self.records.rows[name].to_numpy()[rows] for name in ("patient", "lesion"))
            index = ring(patient, lesion, self.images.checksums(rows), context)
        encoded = with_black(rows, with_context[0]) if with_context else rows
        ends = np.cumsum([len(network.extractors) for network in self.networks])
        probability, attention = np.zeros(len(rows)), np.zeros(index.shape)
        for view in range(self.tta):
            label = f"Scoring images {rows[0] + 1} to {rows[-1] + 1} of {len(self.records)}"
            vectors = self.encoder(encoded, label + f", view {view + 1}" * (self.tta > 1), view)
            vectors = with_metadata(vectors, self.metadata[encoded])
            for scorer, own in zip(self.scorers, np.split(vectors, ends[:-1], axis=1), strict=True):
                scores = scorer(own, index)
                probability += expit(scores.logit) / (self.tta * len(self.networks))
                attention += scores.attention / (self.tta * max(len(with_context), 1))
        return Scored(np.minimum(probability, 1), index, attention)
