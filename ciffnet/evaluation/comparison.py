"""Models' figures on the same images, and their differences.

Each fold has its own model and its own calibration, so a pair of images from two folds says nothing about
ranking. A difference in AUC therefore counts only the positive-negative pairs within a fold.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from ciffnet.evaluation import intervals, sweeps
from ciffnet.evaluation.intervals import FEWEST_PATIENTS, Interval
from ciffnet.evaluation.metrics import (
    LARGEST,
    MEASURES,
    Ranking,
    by_seed,
    defined,
    measures,
    ordered_pairs,
    ratio,
    spread_of_aucs,
)
from ciffnet.evaluation.model_scores import ModelScores
from tfrecords_tools._support.errors import counted

WITHIN = "auc_within_folds"
WHY_NO_INTERVAL = (
    f"with fewer than {FEWEST_PATIENTS} patients of each class, a 95% interval cannot be trusted to hold the "
    "truth even 90% of the time"
)
_BLOCK_CELLS = 500_000  # Resamples are measured a block at a time, so that memory does not grow with them.


class ClassSize(NamedTuple):
    """The size of the rarer class."""

    patients: int
    images: int


class _Tally:
    """Counts each resample's images by class and level, as one product with the patients' weights."""

    def __init__(self, positive: np.ndarray, patient: np.ndarray, level: np.ndarray, levels: int) -> None:
        self._levels = levels
        cell = np.where(positive, levels + level, level)
        shape = (2 * levels, patient.max() + 1)
        self._images = csr_array((np.ones(len(level)), (cell, patient)), shape=shape)

    def counts(self, weights: np.ndarray) -> np.ndarray:
        """From weights by patient and resample, to counts by class, level and resample."""
        return (self._images @ weights).reshape(2, self._levels, -1)


class Comparison:
    """Measures any number of models on the same resamples of patients, so that differences are paired.

    Args:
        rows: The images, with `label`, `group` or `patient_id`, and `fold` if there are folds.
        scores: By name, each model's scores in the order of `rows`, or a row of scores for each of its seeds.
        resamples: The number of resamples.
        seed: The seed of the resamples.
        fewest: With fewer patients of either class than this, every interval is None.
    """

    def __init__(
        self,
        rows: pd.DataFrame,
        scores: Mapping[str, ArrayLike],
        resamples: int = 1000,
        seed: int = 0,
        fewest: int = FEWEST_PATIENTS,
    ) -> None:
        self._fewest = fewest
        self._positive = rows["label"].to_numpy() == 1
        self._patient = intervals.patient_numbers(rows)
        self._fold = np.unique(rows.get("fold", np.zeros(len(rows))), return_inverse=True)[1]

        folds_with_pairs = np.intersect1d(self._fold[self._positive], self._fold[~self._positive])
        self.pooled_size = self._rarer_class(np.ones(len(rows), bool))
        self.paired_size = self._rarer_class(np.isin(self._fold, folds_with_pairs))

        self._by_fold = _Tally(self._positive, self._patient, self._fold, self._fold.max() + 1)
        self._tallies = {
            name: [self._tallies_of(own) for own in by_seed(values)] for name, values in scores.items()
        }

        if self.pooled_size.patients < fewest:
            resamples = 0  # No interval will be given.
        self._values = self._resample(resamples, seed)

    def _rarer_class(self, chosen: np.ndarray) -> ClassSize:
        positive = self._positive[chosen]
        return ClassSize(
            patients=intervals.patients_of_rarer_class(self._patient[chosen], positive),
            images=int(min(positive.sum(), (~positive).sum())),
        )

    def _tallies_of(self, scores: np.ndarray) -> tuple[_Tally, _Tally]:
        """By the pooled ranking, and by one that puts all of fold 0 first, then all of fold 1, and so on."""
        rank = np.unique(scores.astype(float), return_inverse=True)[1]
        return self._tally_by(rank), self._tally_by(rank - self._fold * len(rank))

    def _tally_by(self, rank: np.ndarray) -> _Tally:
        ranking = Ranking(self._positive, rank)
        return _Tally(self._positive, self._patient, ranking.level, ranking.levels)

    def _resample(self, resamples: int, seed: int) -> dict[str, dict[str, np.ndarray]]:
        """By model and figure, each seed's value on the data themselves, and then on each resample."""
        stratum = intervals.strata(self._patient, self._fold)
        # A resample has a weight for each patient, and a tally of about four cells for each positive.
        cells = max(len(stratum), 4 * int(self._positive.sum()))
        draws = intervals.patient_weights(stratum, resamples, seed, block=max(_BLOCK_CELLS // cells, 1))
        blocks = [self._measure(np.ones((len(stratum), 1))), *map(self._measure, draws)]
        values = {}
        for name, figures in blocks[0].items():
            values[name] = {key: np.hstack([block[name][key] for block in blocks]) for key in figures}
        return values

    def _measure(self, weights: np.ndarray) -> dict[str, dict[str, np.ndarray]]:
        """By model and figure, each seed's value under each column of the patients' `weights`."""
        fold_counts = self._by_fold.counts(weights)
        negatives, positives = fold_counts
        pairs_within_folds = (negatives * positives).sum(axis=0)
        # Ranked fold after fold, a pair from two folds is in order if its positive has the earlier fold,
        # whatever the scores. Taking those pairs away leaves the ordered pairs within folds.
        ordered_across_folds = ordered_pairs(fold_counts) - pairs_within_folds / 2
        found = {}
        for name, seeds in self._tallies.items():
            each = []
            for pooled, fold_after_fold in seeds:
                ordered = ordered_pairs(fold_after_fold.counts(weights)) - ordered_across_folds
                each.append(measures(pooled.counts(weights)) | {WITHIN: ratio(ordered, pairs_within_folds)})
            found[name] = {key: np.array([one[key] for one in each]) for key in each[0]}
        return found

    def figures(self, name: str, keys: tuple[str, ...] = ("auc", WITHIN)) -> dict[str, Any]:
        """The model's value of each key, and its interval as `KEY_ci`."""
        found: dict[str, Any] = {}
        for key in keys:
            values = self._values[name][key]
            value = values[:, 0].mean()
            size = self.paired_size if key == WITHIN else self.pooled_size
            bounds: Interval = None
            if size.patients >= self._fewest:
                largest = LARGEST.get(key, 1)  # The interval is that of a share of this.
                half_width = intervals.margin(size.patients, values) / largest
                shares = intervals.share_interval(value / largest, half_width, size.images, key)
                bounds = [share * largest for share in shares]
            found |= {key: defined(value), f"{key}_ci": bounds}
        return found

    def gain(self, name: str, over: str, pair_seeds: bool = True) -> dict[str, Any]:
        """One model's `gain` over another in AUC within folds, and its interval `gain_ci`.

        With `pair_seeds`, models that have equally many seeds are compared seed by seed.
        """
        ours, theirs = self._values[name][WITHIN], self._values[over][WITHIN]
        gain = float(ours[:, 0].mean() - theirs[:, 0].mean())
        patients = self.paired_size.patients
        if patients < self._fewest:
            return {"gain": defined(gain), "gain_ci": None}
        terms = [ours - theirs] if pair_seeds and len(ours) == len(theirs) else [ours, -theirs]
        half_width = intervals.margin(patients, *terms)
        return {"gain": gain, "gain_ci": [max(gain - half_width, -1.0), min(gain + half_width, 1.0)]}

    def summary(self, name: str, over: str, pair_seeds: bool = True) -> dict[str, Any]:
        """A model's row in the tables of `compare` and `blend`: its AUCs, and its gain over another."""
        figures = self.figures(name, ("auc", WITHIN, "pauc"))
        return {"name": name, **figures, **self.gain(name, over, pair_seeds)}


def with_intervals(
    rows: pd.DataFrame,
    resamples: int,
    seed: int,
    scores: ArrayLike | None = None,
    control: ArrayLike | None = None,
) -> dict[str, Any]:
    """Count the rows and measure `scores`, or else the rows' own, with the gain over any `control`."""
    positives = rows[rows["label"] == 1]
    models = {"model": rows["score"] if scores is None else scores}
    if control is not None:
        models["control"] = control
    compared = Comparison(rows, models, resamples, seed)
    return {
        "images": len(rows),
        "patients": rows["patient_id"].nunique(),
        "positives": len(positives),
        "positive_patients": positives["patient_id"].nunique(),
        **compared.figures("model", (*MEASURES, WITHIN)),
        **({} if control is None else compared.gain("model", "control")),
    }


def compare_models(models: ModelScores) -> dict[str, Any]:
    """Compute what `compare` returns: each model's figures, and its gain over the first."""
    rows, names = models.rows.assign(fold=models.shared_folds), list(models.scores)
    compared = Comparison(rows, dict(models.scores.items()))
    settings = dict(zip(names, sweeps.differences(models.runs) if models.runs else [], strict=False))
    figures = [
        {**compared.summary(name, over=names[0]), "settings": settings.get(name, {})} for name in names
    ]
    notes = [f"Warning: {warning}" for warning in models.warnings()] + models.notes
    if models.folds_differ:
        notes.append("The models' folds differ, so gains count only pairs that share a fold in all of them.")
    if not figures[0]["gain_ci"]:
        notes.append(f"No intervals for the gains: {WHY_NO_INTERVAL}.")
    return {
        "images": len(rows),
        "patients": rows["patient_id"].nunique(),
        "positives": int(rows["label"].sum()),
        "models": figures,
        "recipes": _compare_recipes(models, rows, settings),
        "rank_correlation": _rank_correlation(models.scores, rows["fold"]),
        "notes": notes,
    }


def _compare_recipes(
    models: ModelScores, rows: pd.DataFrame, settings: Mapping[str, dict[str, Any]]
) -> list[dict[str, Any]]:
    """Compare the models again, with the runs that differ in seed alone counted as one."""
    names, runs = list(models.scores), models.runs
    groups = [sorted(group, key=lambda index: runs[index].config.seed) for group in sweeps.by_recipe(runs)]
    groups += [[index] for index in range(len(runs), len(names))]  # Each file is a recipe of its own.
    scores, seeds, details = {}, {}, {}
    for group in groups:
        own = [names[index] for index in group]
        name = own[0] if len(own) == 1 else f"{own[0]} and {counted(len(own) - 1, 'more seed')}"
        scores[name] = models.scores[own].to_numpy().T
        seeds[name] = [runs[index].config.seed for index in group if index < len(runs)]
        details[name] = {
            "models": own,
            "settings": {key: value for key, value in settings.get(own[0], {}).items() if key != "seed"},
            "seeds": {"values": seeds[name], **spread_of_aucs(rows["label"], scores[name])},
        }
    compared, first = Comparison(rows, scores), next(iter(scores))
    return [
        compared.summary(name, over=first, pair_seeds=seeds[name] == seeds[first]) | details[name]
        for name in scores
    ]


def _rank_correlation(scores: pd.DataFrame, fold: pd.Series) -> list[list[float | None]]:
    """Correlate each pair of models. Ranks are divided by their fold's size, to give all folds one scale."""
    ranks = scores.groupby(fold).rank() - 0.5
    shares = ranks.div(fold.groupby(fold).transform("size"), axis=0)
    return [list(map(defined, row)) for row in shares.corr().to_numpy()]
