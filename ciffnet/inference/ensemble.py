"""The networks of several folds, scoring a record set together."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from ciffnet import backend
from ciffnet.checks.image_check import ImageCheck
from ciffnet.data import augmentation
from ciffnet.data.loading import Images, Placed, source_of
from ciffnet.data.siblings import EMPTY
from ciffnet.inference.predictor import Predictor, power_of_two, with_black, with_metadata
from ciffnet.models.network import Network
from ciffnet.runs.folder import Run
from ciffnet.runs.networks import load_networks
from tfrecords_tools._support.terminal import progress
from tfrecords_tools.records import Records

_VIEWS_AT_ONCE = 8192  # whole patients, with about this many views of images, have their vectors in memory


class Scored(NamedTuple):
    rows: np.ndarray
    probabilities: dict[str, np.ndarray]  # (networks, rows), as `score` and with any other contexts
    siblings: np.ndarray  # each image's context, as rows of the records
    attention: np.ndarray
    vectors: list[np.ndarray]  # each network's features of the plain images

    def mean(self, name: str = "score") -> np.ndarray:
        return np.asarray(self.probabilities[name].mean(axis=0))


class Ensemble:
    """Scores with each network, averaging over the first `tta` flips and quarter turns.

    Each image is decoded once, for all networks and views. The networks must have been built by the engine
    of `predictor`, in its precision.
    """

    def __init__(
        self, predictor: Predictor, networks: Sequence[Network], records: Records, tta: int = 1
    ) -> None:
        self.predictor, self.networks, self.records = predictor, networks, records
        config, engine, frozen = networks[0].config, predictor.engine, networks[0].frozen_backbone
        self.stored, self.metadata = source_of([records], config), networks[0].metadata.of(records)
        self.scorers = [predictor.scorer(network) for network in networks]
        self._extractors = [predictor.extractor(one, role) for one in networks for role in one.extractors]
        self._shared_backbone = predictor.maps(frozen) if frozen else None
        self._batch_size = min(
            config.batch_size, power_of_two(len(records)) if predictor.config.xla else len(records)
        )
        own_rows = -(-self._batch_size // engine.replicas) * len(engine.local)
        self._views: list[list[Placed]] = [[]]  # what each view adds to a loaded batch
        if isinstance(self.stored, Images):
            warps = (
                augmentation.transforms(np.full(own_rows, view), self.stored.size, config)
                for view in range(1, tta)
            )
            self._views += [[engine.put({"warp": warp}, {})] for warp in warps]

    def in_parts(
        self, context: int, controls: bool = False, check: ImageCheck | None = None
    ) -> Iterator[Scored]:
        """Score all rows in order. A `check` only works in the first call, as images are first decoded."""
        if isinstance(self.stored, Images):
            self.stored.on_decode = check.measure if check else None
        patient = self.records.rows["patient"].to_numpy()
        starts = np.unique(np.searchsorted(patient, patient[:: _VIEWS_AT_ONCE // len(self._views)]))
        for start, stop in pairwise([*starts, len(patient)]):
            part = self.score(np.arange(start, stop), context, controls)
            if check:
                check.add(part.rows, part.vectors)
            yield part

    def probabilities(self, context: int) -> np.ndarray:
        return np.concatenate([part.mean() for part in self.in_parts(context)])

    def score(self, rows: np.ndarray, context: int, controls: bool = False) -> Scored:
        """Score whole patients. `controls` adds the scores with no, fewer and other patients' siblings."""
        with_context = [network for network in self.networks if network.uses_context]
        encoded = with_black(rows, with_context[0]) if with_context else rows
        label = f"Scoring images {rows[0] + 1} to {rows[-1] + 1} of {len(self.records)}"
        # This comes first, since decoding also gives the keys by which siblings are ordered.
        by_view = self._vectors(encoded, label)
        siblings = self.stored.siblings(self.records.rows, self.metadata, rows)
        index = siblings.index(context if with_context else 0)
        contexts = {"score": index} | (siblings.controls(context, seed=0) if controls else {})
        probabilities = {name: np.zeros((len(self.networks), len(rows))) for name in contexts}
        attention = np.zeros(index.shape)
        for by_network in by_view:
            for n, vectors in enumerate(by_network):
                vectors = with_metadata(vectors, encoded, self.metadata)
                scores = {name: self.scorers[n](vectors, other) for name, other in contexts.items()}
                for name, found in scores.items():
                    probabilities[name][n] += expit(found.logit)
                attention += scores["score"].attention / (len(by_view) * max(len(with_context), 1))
        means = {name: total / len(by_view) for name, total in probabilities.items()}
        plain = [vectors[: len(rows), 0].copy() for vectors in by_view[0]]
        return Scored(rows, means, np.where(index == EMPTY, EMPTY, rows[index]), attention, plain)

    def _vectors(self, rows: np.ndarray, label: str) -> list[list[np.ndarray]]:
        """For each view and each network, an array of shape (rows, roles, features)."""
        batches = list(
            self.predictor.batches(self._encode, self.stored, rows, 0 * rows, label, self._batch_size)
        )
        in_order = map(np.concatenate, zip(*batches, strict=True))
        return [
            [np.stack([next(in_order) for _ in network.extractors], axis=1) for network in self.networks]
            for _ in self._views
        ]

    def _encode(self, batch: Placed) -> list[Placed]:
        found = []
        for view in self._views:
            inputs = self.predictor.engine.inputs(batch, *view)
            if self._shared_backbone:
                inputs = self._shared_backbone(inputs)
            found += [extractor(inputs) for extractor in self._extractors]
        return found


def load_ensemble(
    run: Run,
    chosen: Mapping[int, int],
    records: Records,
    precision: str,
    tta: int = 1,
    controls: bool = False,
) -> Ensemble:
    """Load the chosen phase of each fold, and any `controls` as in `load_networks`."""
    engine = backend.start()
    predictor = Predictor(engine, run.config.updated({"precision": precision}))
    engine.announce(predictor.config)
    with progress("Loading the models"), engine.building(predictor.config.precision):
        networks = load_networks(run, chosen, controls)
    return Ensemble(predictor, networks, records, tta)
