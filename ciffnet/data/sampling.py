"""Drawing an epoch's batches, as row numbers. `loading.py` then loads the rows.

All of an epoch's randomness is drawn here, from one seed, which is why training resumes exactly. A batch has
P primaries and, where there is context, a pool of C context images:

    primary, primary_view   (P,)  rows of the table, and the numbers that pick their augmented views
    label                   (P,)
    sample_weight           (P,)  0 in the padding, which repeats other rows to keep the shape fixed
    context, context_view   (C,)  the pool
    context_label           (C,)  -1 where a sibling has no label
    index                   (P, slots)  each primary's siblings as places in the pool, or EMPTY
    primary_in_pool         (P,)  in patient groups, each primary's own place in the pool

Some settings add `primary_known` and `context_known` (the metadata that dropout leaves), `mix` (mixup's
shares), `loss_weight` (that of the row's record set), `diagnosis`, and `logit_offset` (which the loss adds
to the primary's logit).
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
import pandas as pd

from ciffnet.config import MOST_TEST_TIME_VIEWS, Config
from ciffnet.data.metadata import Metadata
from ciffnet.data.siblings import BLACK, EMPTY, patient_rows, values_of
from ciffnet.data.splits import with_unlabelled_siblings
from tfrecords_tools.labels import UNLABELLED

Batch = dict[str, np.ndarray]
Rng = np.random.Generator
_DRAWN_PREVALENCE = 0.1  # By default, phase 2 draws rarer positives up to this share.
_FEWEST_DRAWN_BATCHES = 32
_POOL_LEEWAY = 6  # A pool may be this many images from its usual size, if groups then pack better.


@dataclass
class Sampler(ABC):
    """Draws epochs whose batches have one shape in every epoch and fold, so that a step is compiled once.

    Attributes:
        rows: The labelled rows of `table` to train on.
        table: The rows of all record sets, as `splits.all_rows` gives them.
        config: The settings.
        uses_context: Whether the network takes each primary's siblings.
        one_extractor: Whether primary and context images pass through the same extractor.
        metadata: How the network takes metadata, and its values for all rows of the table.
        per_row: What a batch gets for each primary beside its label, for all rows of the table.
        whole_patients: Whether it needs the records' own patients, and so has no use for `--extra`.
        cached_features: Whether the inputs are vectors, from the extractor as earlier phases left it.
    """

    rows: np.ndarray
    table: pd.DataFrame
    config: Config
    uses_context: bool = False
    one_extractor: bool = True
    metadata: tuple[Metadata, np.ndarray] | None = None
    per_row: Batch = field(default_factory=dict)

    whole_patients: ClassVar[bool] = False
    cached_features: ClassVar[bool] = False

    @property
    @abstractmethod
    def roles(self) -> dict[str, int]:
        """The roles whose rows must be loaded, and how many of each a batch has."""

    @abstractmethod
    def draw_rows(self, rng: Rng) -> list[Batch]: ...

    @cached_property
    def labels(self) -> np.ndarray:
        return np.asarray(self.table["target"])

    @cached_property
    def loaded_rows(self) -> np.ndarray:
        """The rows, followed by any unlabelled ones that its batches hold as context."""
        return with_unlabelled_siblings(self.rows, self.table) if self.uses_context else self.rows

    @cached_property
    def class_weights(self) -> tuple[float, float]:
        return class_weights(self.labels[self.rows], self.config, oversampled=True)

    def epoch(self, rng: Rng) -> list[Batch]:
        """Draw one epoch's batches."""
        config, batches = self.config, self.draw_rows(rng)
        for batch in batches:
            batch |= {name: values[batch["primary"]] for name, values in self.per_row.items()}
            if self.metadata:
                draw_known = self.metadata[0].draw_known
                for role in self.roles:
                    batch[f"{role}_known"] = draw_known(len(batch[role]), config.metadata_dropout, rng)
            if config.mixup and not self.whole_patients:
                batch["mix"] = rng.beta(config.mixup, config.mixup, len(batch["label"])).astype(np.float32)
        return batches

    def with_values(self, drawn: Batch) -> Batch:
        """Add the class weights and the metadata to one batch. A whole epoch's could take gigabytes."""
        batch = drawn | {"class_weights": np.array(self.class_weights, np.float32)}
        if self.metadata:
            metadata, values = self.metadata
            for role in self.roles:
                known = batch.pop(f"{role}_known")
                batch[f"{role}_metadata"] = metadata.only(known, values_of(batch[role], values))
        return batch


class SingleImages(Sampler):
    """Phase 1: images shuffled across patients."""

    @property
    def roles(self) -> dict[str, int]:
        return {"primary": self.config.batch_size}

    def rows_of_epoch(self, rng: Rng) -> np.ndarray:
        """Each row comes once, or positives more often if oversampled."""
        rows, labels, config = self.rows, self.labels, self.config
        positives = rows[labels[rows] == 1]
        if config.imbalance != "oversample" or not len(positives):
            return rows
        wanted = round((len(rows) - len(positives)) * config.positive_share / (1 - config.positive_share))
        return np.concatenate([rows, np.resize(rng.permutation(positives), max(wanted - len(positives), 0))])

    def draw_rows(self, rng: Rng) -> list[Batch]:
        """The first rows fill the last batch."""
        rows, labels, config = self.rows_of_epoch(rng), self.labels, self.config
        order = rng.permutation(rows)
        shape = -(-len(order) // config.batch_size), config.batch_size
        weights = (np.arange(np.prod(shape)).reshape(shape) < len(order)).astype(np.float32)
        views = np.resize(random_views(rng, len(order)), shape)
        return [
            {
                "primary": own,
                "primary_view": view,
                "label": labels[own].astype(np.float32),
                "sample_weight": weight,
            }
            for own, view, weight in zip(np.resize(order, shape), views, weights, strict=True)
        ]


class CachedFeatures(SingleImages):
    """Phase 2: shuffled lesions, each with random siblings of its own, which cost only a look-up."""

    whole_patients = True
    cached_features = True

    @property
    def roles(self) -> dict[str, int]:
        pool = {"context": self.config.batch_size * self.config.context}
        return super().roles | (pool if self.uses_context else {})

    @cached_property
    def _drawn_counts(self) -> tuple[np.ndarray, np.ndarray]:
        """How many negatives and positives there are, and how many of each an epoch draws."""
        counts = np.bincount(self.labels[self.rows], minlength=2)
        imbalance = self.config.imbalance
        redraws = imbalance == "auto" or (imbalance == "weights" and self.config.checks_phases)
        if not redraws or not 0 < counts[1] < _DRAWN_PREVALENCE * counts.sum():
            return counts, counts
        fewest = min(_FEWEST_DRAWN_BATCHES * self.config.batch_size, counts.sum())
        positives = max(counts[1], round(_DRAWN_PREVALENCE * fewest))
        return counts, np.array([round(positives / _DRAWN_PREVALENCE) - positives, positives])

    def rows_of_epoch(self, rng: Rng) -> np.ndarray:
        """Where positives are rare, an epoch has all of them, with a fresh sample of the negatives."""
        counts, drawn = self._drawn_counts
        if (counts == drawn).all():
            return super().rows_of_epoch(rng)
        by_class = (self.rows[self.labels[self.rows] == label] for label in (0, 1))
        return np.concatenate(
            [np.resize(rng.permutation(own), n) for own, n in zip(by_class, drawn, strict=True)]
        )

    def with_values(self, drawn: Batch) -> Batch:
        """Drawing positives more often raises their log-odds. Class weights or an offset make up for that."""
        batch, (counts, in_epoch) = super().with_values(drawn), self._drawn_counts
        times_drawn = (np.maximum(in_epoch, 1) / np.maximum(counts, 1)).astype(np.float32)
        offset = batch.get("logit_offset", np.zeros_like(batch["label"]))
        if self.config.imbalance == "weights":
            scale = np.float32(in_epoch.sum() / counts.sum()) / times_drawn
            return batch | {"logit_offset": offset, "class_weights": batch["class_weights"] * scale}
        return batch | {"logit_offset": offset + np.log(times_drawn[1] / times_drawn[0])}

    def draw_rows(self, rng: Rng) -> list[Batch]:
        batches = super().draw_rows(rng)
        if not self.uses_context:
            return batches
        patient, lesion = self.table["patient"].to_numpy(), self.table["lesion"].to_numpy()
        siblings = np.full((len(self.table), self.config.context), EMPTY)
        for places in patient_rows(patient[self.loaded_rows]):
            own = rng.permutation(self.loaded_rows[places])
            chosen = _following(own, lesion, self.config.context)
            siblings[own, : chosen.shape[1]] = chosen
        for batch in batches:
            chosen = siblings[batch["primary"]]
            pool = np.where(chosen == EMPTY, batch["primary"][:, None], chosen).ravel()
            index = np.where(chosen == EMPTY, EMPTY, np.arange(chosen.size).reshape(chosen.shape))
            batch |= _with_context(pool, random_views(rng, len(pool)), index, self.labels, self.config, rng)
        return batches


class Group(NamedTuple):
    """Rows of one patient, which are each other's context. The first `primaries` of them are scored."""

    rows: np.ndarray
    primaries: int


class PatientGroups(Sampler):
    """Phase 3: groups of one patient's images, so that each passes once through each extractor."""

    whole_patients = True

    @property
    def roles(self) -> dict[str, int]:
        primaries, pool = self.shape
        if self.uses_context and self.one_extractor:
            # The primaries are in the pool, and need no second pass.
            return {"context": pool}
        return {"primary": primaries, "context": pool} if self.uses_context else {"primary": primaries}

    @cached_property
    def class_weights(self) -> tuple[float, float]:
        return class_weights(self.labels[self.rows], self.config, oversampled=False)

    @cached_property
    def _all_labelled(self) -> np.ndarray:
        return np.flatnonzero((self.table["record_set"] == 0) & (self.labels != UNLABELLED))

    @cached_property
    def labelled_share(self) -> float:
        """Of the lesions of all patients who have any label."""
        return len(self._all_labelled) / len(with_unlabelled_siblings(self._all_labelled, self.table))

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The (P, C) near `batch_size` that encodes the fewest images. It is the same in all folds.

        Unlabelled lesions count towards the batch size, since they take memory too.
        """
        rows, size = self._all_labelled, self.config.batch_size * self.labelled_share
        needs = _needs(self.groups(rows, np.random.default_rng(0)))
        largest_group, only_pool = int(needs[:, 1].max()), self.uses_context and self.one_extractor
        usual_pool = max(round(size * needs[:, 1].sum() / len(rows)), largest_group)
        fewest = int(needs[:, 0].max())
        size = max(round(size), fewest)
        pools = range(max(usual_pool - _POOL_LEEWAY, largest_group, size), usual_pool + _POOL_LEEWAY + 1)

        def passes(shape: tuple[int, int]) -> int:
            return (int(_first_fit(needs, shape).max()) + 1) * (shape[1] if only_pool else sum(shape))

        if only_pool:  # Only the pool is encoded, so all of it may as well be scored.
            return min(((pool, pool) for pool in pools), key=passes)
        primaries = range(max(size - size // 16, fewest), size + size // 16 + 1)
        return min(((count, pool) for count in primaries for pool in pools if pool >= count), key=passes)

    def groups(self, rows: np.ndarray, rng: Rng) -> list[Group]:
        """Make every row a primary once, in a group that is topped up to `context + 1` images.

        The largest groups come first, since they then pack best.
        """
        groups, most = [], min(self.config.context + 1, self.config.batch_size)
        rows = with_unlabelled_siblings(rows, self.table)
        for places in patient_rows(self.table["patient"].to_numpy()[rows]):
            own = rng.permutation(rows[places])
            size, labelled = (
                min(self.config.context + 1, len(own)),
                np.flatnonzero(self.labels[own] != UNLABELLED),
            )
            # A group is labelled in the same share as its patient is, so that its context is a fair sample.
            step = math.ceil(most * len(labelled) / len(own))
            for start in range(0, len(labelled), step):
                primaries = labelled[start : start + step].tolist()
                following = [(primaries[0] + n) % len(own) for n in range(size)]
                group = list(dict.fromkeys(primaries + following))[:size]
                groups.append(Group(own[group], len(primaries)))
        return sorted((groups[n] for n in rng.permutation(len(groups))), key=lambda group: -len(group.rows))

    def draw_rows(self, rng: Rng) -> list[Batch]:
        groups = self.groups(self.rows, rng)
        bins = patient_rows(_first_fit(_needs(groups), self.shape))
        return [self._batch([groups[n] for n in bins[number]], rng) for number in rng.permutation(len(bins))]

    def _batch(self, groups: Sequence[Group], rng: Rng) -> Batch:
        (primaries, pool_size), context = self.shape, self.config.context
        pool = np.concatenate([group.rows for group in groups])
        owner = np.repeat(np.arange(len(groups)), [len(group.rows) for group in groups])
        scored = np.flatnonzero(np.concatenate([np.arange(len(one.rows)) < one.primaries for one in groups]))
        in_pool, lesion = np.resize(scored, primaries), self.table["lesion"].to_numpy()[pool]
        allowed = (owner == owner[in_pool, None]) & (lesion != lesion[in_pool, None])
        places = np.argsort(~allowed, axis=1, kind="stable")[:, :context]
        index = np.where(np.take_along_axis(allowed, places, axis=1), places, EMPTY)
        index = np.pad(index, [(0, 0), (0, context - index.shape[1])], constant_values=EMPTY)
        pool, views = np.resize(pool, pool_size), random_views(rng, pool_size)
        batch = {
            "primary": pool[in_pool],
            "primary_view": views[in_pool],
            "label": self.labels[pool[in_pool]].astype(np.float32),
            "sample_weight": (np.arange(primaries) < len(scored)).astype(np.float32),
            "primary_in_pool": in_pool.astype(np.int32),
        }
        return batch | _with_context(pool, views, index, self.labels, self.config, rng)


def random_views(rng: Rng, count: int) -> np.ndarray:
    return rng.integers(MOST_TEST_TIME_VIEWS, 2**62, count)


def class_weights(labels: np.ndarray, config: Config, oversampled: bool = False) -> tuple[float, float]:
    """Return weights that give positives `positive_share` of the loss, unless oversampling does that."""
    prevalence, wanted = float(labels.mean()), config.positive_share
    instead = config.imbalance == "oversample" and not oversampled and prevalence < wanted
    if (config.imbalance == "weights" or instead) and 0 < prevalence < 1:
        return (1 - wanted) / (1 - prevalence), wanted / prevalence
    return 1.0, 1.0


def _with_context(
    pool: np.ndarray, views: np.ndarray, index: np.ndarray, labels: np.ndarray, config: Config, rng: Rng
) -> Batch:
    """Drop context at random (section IV-D4). With `missing_context=black`, fill empty slots with black."""
    index = np.where(rng.random(index.shape) < config.context_dropout, EMPTY, index)
    known = labels[pool]
    if config.missing_context == "black":
        index = np.where(index == EMPTY, len(pool), index)
        pool, views, known = np.append(pool, BLACK), np.append(views, 0), np.append(known, 0)
    return {
        "context": pool,
        "context_view": views,
        "context_label": known.astype(np.float32),
        "index": index.astype(np.int32),
    }


def _following(rows: np.ndarray, lesion: np.ndarray, count: int) -> np.ndarray:
    """Give each row the next `count` rows of other lesions, wrapping round. EMPTY fills any other slots."""
    steps = np.arange(min(count, len(rows) - 1))
    chosen = rows[(np.arange(len(rows))[:, None] + 1 + steps) % len(rows)]
    own_lesion = lesion[rows]
    for repeated in np.unique(own_lesion[(lesion[chosen] == own_lesion[:, None]).any(axis=1)]):
        own, others = np.flatnonzero(own_lesion == repeated), np.flatnonzero(own_lesion != repeated)
        chosen[own] = EMPTY
        if len(others):
            ahead = np.searchsorted(others, own)[:, None] + steps[: len(others)]
            chosen[own, : ahead.shape[1]] = rows[others[ahead % len(others)]]
    return np.asarray(chosen)


def _needs(groups: Sequence[Group]) -> np.ndarray:
    return np.array([(group.primaries, len(group.rows)) for group in groups])


def _first_fit(needs: np.ndarray, capacity: tuple[int, int]) -> np.ndarray:
    """Put each (primaries, images) pair into the first batch with room, and return their numbers."""
    free = np.tile(np.array(capacity)[:, None], len(needs))
    bins, used = np.zeros(len(needs), int), 0
    for number, (scored, images) in enumerate(needs):
        bins[number] = chosen = np.argmax((free[0, : used + 1] >= scored) & (free[1, : used + 1] >= images))
        free[:, chosen] -= scored, images
        used = max(used, int(chosen) + 1)
    return bins
