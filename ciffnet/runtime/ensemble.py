"""The networks of several folds, scoring a record set together."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy.special import expit

from ciffnet.data.context import EMPTY, other_contexts, ring
from ciffnet.data.sources import stored_inputs
from ciffnet.models.network import Network
from ciffnet.runtime.cluster import cluster
from ciffnet.runtime.scoring import Encoder, Scorer, encode_all, metadata_of, with_black, with_metadata
from tfrecords_tools.records import Records

_ROWS_AT_ONCE = 8192  # whole patients, of about this many images, have their vectors in memory


class Scored(NamedTuple):
    rows: np.ndarray
    probabilities: dict[str, np.ndarray]  # (networks, rows), as `score` and with any other contexts
    siblings: np.ndarray  # each image's context, as rows of the records
    attention: np.ndarray
    vectors: list[np.ndarray]  # each network's features of the plain images

    def mean(self, name: str = "score") -> np.ndarray:
        return np.asarray(self.probabilities[name].mean(axis=0))


class Ensemble:
    """Scores with each network, averaging over the first `tta` flips and quarter turns."""

    def __init__(self, networks: Sequence[Network], records: Records, tta: int = 1) -> None:
        self.networks, self.records, self.tta = networks, records, tta
        config = networks[0].config
        self.images = stored_inputs([records], config)
        self.metadata = metadata_of(records.rows, config)
        self.scorers = [Scorer(network) for network in networks]
        calls = cluster().backbone_calls(config)

        def encode(images: tf.Tensor) -> tf.Tensor:
            found = encode_all(networks, images, calls)
            return tf.concat([tf.reshape(one, (tf.shape(one)[0], -1)) for one in found], axis=1)

        self.encoder = Encoder(cluster(), encode, self.images, min(config.batch_size, len(records)))

    def in_parts(self, context: int, controls: bool = False) -> Iterator[Scored]:
        """Score all the records' rows, in their order."""
        patient = self.records.rows["patient"].to_numpy()
        starts = np.unique(np.searchsorted(patient, patient[::_ROWS_AT_ONCE]))
        return (self.score(np.arange(*part), context, controls) for part in pairwise([*starts, len(patient)]))

    def probabilities(self, context: int) -> np.ndarray:
        return np.concatenate([part.mean() for part in self.in_parts(context)])

    def index(self, rows: np.ndarray, context: int) -> np.ndarray:
        """Up to `context` siblings for each of `rows`, which are whole patients, as places among them."""
        if not (context and any(network.uses_context for network in self.networks)):
            return np.full((len(rows), 1), EMPTY, np.int32)
        patient, lesion = (self.records.rows[name].to_numpy()[rows] for name in ("patient", "lesion"))
        return ring(patient, lesion, self.images.checksums(rows), context)

    def score(self, rows: np.ndarray, context: int, controls: bool = False) -> Scored:
        """With `controls`, also score with the other contexts, which costs only the head."""
        index = self.index(rows, context)
        contexts = {"score": index}
        if controls:
            contexts |= other_contexts(index, self.records.rows["patient"].to_numpy()[rows], context, 0)
        with_context = [network for network in self.networks if network.uses_context]
        encoded = with_black(rows, with_context[0]) if with_context else rows
        ends = np.cumsum([len(network.extractors) * network.features for network in self.networks])
        probabilities = {name: np.zeros((len(self.networks), len(rows))) for name in contexts}
        attention, plain = np.zeros(index.shape), []
        for view in range(self.tta):
            label = f"Scoring images {rows[0] + 1} to {rows[-1] + 1} of {len(self.records)}"
            joined = self.encoder(encoded, label + f", view {view + 1}" * (self.tta > 1), view)
            for n, own in enumerate(np.split(joined, ends[:-1], axis=1)):
                own = own.reshape(len(encoded), -1, self.networks[n].features)
                plain += [own[: len(rows), 0]] * (view == 0)
                own = with_metadata(own, self.metadata[encoded])
                scores = {name: self.scorers[n](own, siblings) for name, siblings in contexts.items()}
                for name, found in scores.items():
                    probabilities[name][n] += expit(found.logit)
                attention += scores["score"].attention / (self.tta * max(len(with_context), 1))
        means = {name: total / self.tta for name, total in probabilities.items()}
        return Scored(rows, means, np.where(index == EMPTY, EMPTY, rows[index]), attention, plain)
