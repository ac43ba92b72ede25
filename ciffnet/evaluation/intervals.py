"""95% intervals from resampling patients, since one patient's lesions are not independent."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ciffnet.evaluation.metrics import MEASURES, Ranking

Interval = list[float] | None


def patient_weights(patient: ArrayLike, resamples: int, seed: int) -> Iterator[np.ndarray]:
    """How often each row appears in each resample. The order of the rows changes nothing."""
    codes, names = pd.factorize(np.asarray(patient), sort=True)
    rng = np.random.default_rng(seed)
    for _ in range(resamples):
        yield np.bincount(rng.integers(len(names), size=len(names)), minlength=len(names))[codes]


def resampled(
    labels: ArrayLike, scores: Mapping[str, ArrayLike], patient: ArrayLike, resamples: int, seed: int
) -> dict[str, pd.DataFrame]:
    """Each model's measures, one row per resample. All meet the same ones, so differences are paired."""
    rankings = {name: Ranking(labels, values) for name, values in scores.items()}
    drawn: dict[str, list[object]] = {name: [] for name in scores}
    for weights in patient_weights(patient, resamples, seed):
        for name, ranking in rankings.items():
            drawn[name].append(ranking.measure(weights))
    return {name: pd.DataFrame(rows, columns=MEASURES, dtype=float) for name, rows in drawn.items()}


def interval(samples: pd.Series) -> Interval:
    """The percentile interval of the resamples that have both classes."""
    defined = samples.dropna()
    return np.quantile(defined, [0.025, 0.975]).tolist() if len(defined) else None


def with_intervals(rows: pd.DataFrame, resamples: int, seed: int) -> dict[str, object]:
    """The counts and ranking measures of `rows`, each measure with its interval."""
    samples = resampled(rows["label"], {"": rows["target"]}, rows["patient_id"], resamples, seed)[""]
    lone = rows["patient_id"].nunique() < 2  # resampling one patient would claim certainty
    return {
        "images": len(rows),
        "patients": rows["patient_id"].nunique(),
        "positives": int(rows["label"].sum()),
        **Ranking(rows["label"], rows["target"]).measure(),
        **{f"{name}_ci": None if lone else interval(samples[name]) for name in MEASURES},
    }
