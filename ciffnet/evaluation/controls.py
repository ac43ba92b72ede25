"""Does context help? The controls, their paired intervals, and the sentence that those support."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ciffnet.evaluation.comparison import WHY_NO_INTERVAL, Comparison
from ciffnet.evaluation.folds import parts
from ciffnet.evaluation.intervals import Interval

NAMES = {
    "model": "the model",
    "no_context": "retrained with no context",
    "model_plus_metadata": "the model, plus count and metadata",
    "no_context_plus_metadata": "no context, plus count and metadata",
    "count_only": "lesion count alone",
    "phase_1": "phase 1",
    "masked": "the model, context masked",
    "swapped": "the model, another patient's context",
}
_WITH_METADATA = ("model_plus_metadata", "no_context_plus_metadata")


def normal_scores(rows: pd.DataFrame, scores: np.ndarray) -> np.ndarray:
    """Each score's rank within its fold, as a normal quantile. No fold's calibration can change it."""
    by_fold = pd.Series(scores).groupby(np.asarray(rows.get("fold", np.zeros(len(rows)))))
    return np.asarray(ndtri((by_fold.rank() - 0.5) / by_fold.transform("size")))


def filled_ages(rows: pd.DataFrame, training: pd.DataFrame) -> pd.Series:
    """An unknown age is the median of the `training` rows, or 0 if they have none."""
    return rows["age"].fillna(training["age"].median() if training["age"].notna().any() else 0)


def with_metadata(rows: pd.DataFrame, scores: np.ndarray) -> np.ndarray | None:
    """A logistic regression on the rank, lesion count, age, sex and site, fitted on the other folds."""
    common = {
        name: rows[name].where(rows[name].map(rows[name].value_counts()) >= 10) for name in ("sex", "site")
    }
    features = np.column_stack(
        [
            normal_scores(rows, scores),
            np.log(rows["count"]),
            filled_ages(rows, rows),
            pd.get_dummies(pd.DataFrame(common), dummy_na=True),
        ]
    )
    part, labels, combined = parts(rows), rows["label"].to_numpy(), np.zeros(len(rows))
    for name in np.unique(part):
        others = part != name
        if len(np.unique(labels[others])) < 2:
            return None
        model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
        combined[~others] = model.fit(features[others], labels[others]).decision_function(features[~others])
    return combined


def plus_metadata(rows: pd.DataFrame, model: np.ndarray, no_context: np.ndarray) -> dict[str, np.ndarray]:
    """Both sides of the second comparison, or neither if the regression lacks a class to fit."""
    sides = {"model_plus_metadata": model, "no_context_plus_metadata": no_context}
    fitted = {name: with_metadata(rows, scores) for name, scores in sides.items()}
    return {name: scores for name, scores in fitted.items() if scores is not None}


def compare(rows: pd.DataFrame, scores: dict[str, np.ndarray], resamples: int, seed: int) -> dict[str, Any]:
    """Each one's AUC and the model's gain over it. Where it has count and metadata, so has the model."""
    compared, found = Comparison(rows, scores, resamples, seed), {}
    for name in scores:
        ours = "model_plus_metadata" if name in _WITH_METADATA else "model"
        found[name] = compared.figures(name) | compared.gain(ours, name) | {"gain_of": ours}
    return found


def by_context_size(rows: pd.DataFrame, context: int, resamples: int, seed: int) -> list[dict[str, Any]]:
    """AUC when at most so many context images are given (the paper's section IV-D4)."""
    sizes = {name: int(name.removeprefix("context_")) for name in rows if name.startswith("context_")}
    sizes = {"masked": 0, **sizes, "score": context}
    compared = Comparison(rows, {name: rows[name] for name in sizes}, resamples, seed)
    return [{"images": size, **compared.figures(name)} for name, size in sizes.items()]


def signed(gain: float | None, bounds: Interval, digits: int = 3) -> str:
    if gain is None:
        return "undefined"
    return f"{gain:+.{digits}f}" + (
        f" ({bounds[0]:+.{digits}f} to {bounds[1]:+.{digits}f})" if bounds else ""
    )


def verdict(controls: dict[str, Any], uses_context: bool) -> dict[str, Any]:
    """Context helps only if the gain's interval lies above 0 both without and with count and metadata."""
    plain, informed = controls.get("no_context"), controls.get("no_context_plus_metadata")
    if not uses_context:
        return _untested("this model does not use any")
    if plain is None:
        return _untested("add the no-context control for these folds with `train --controls`")
    if not plain["gain_ci"]:
        return _untested(f"too few patients, since {WHY_NO_INTERVAL}")
    if informed is None:
        return _untested(
            "one fold holds all of a class, so count and metadata cannot be fitted on the others"
        )
    if plain["gain_ci"][0] > 0 and informed["gain_ci"][0] > 0:
        answer, claim = "helps", "Patient context helps"
    elif plain["gain_ci"][0] > 0:
        answer, claim = "count", "Patient context shows no gain beyond what lesion count and metadata give"
    elif plain["gain_ci"][1] < 0:
        answer, claim = "hurts", "Patient context does not help here, and the model is worse for it"
    else:
        answer, claim = "no evidence", "These data do not show that patient context helps"
    first, second = (signed(one["gain"], one["gain_ci"]) for one in (plain, informed))
    sentence = (
        f"{claim}: AUC within folds changes by {first} against the same recipe with no context, and by "
        f"{second} when both also have count and metadata (paired 95% intervals)."
    )
    smallest = max(one["gain"] - one["gain_ci"][0] for one in (plain, informed))
    if answer == "no evidence" and smallest:
        sentence += (
            f" The smallest gain that these data could have shown between these models is {smallest:.2g}."
        )
    elif answer == "no evidence":
        sentence += " The two rank alike in every fold, so not even the smallest gain could have shown."
    return {"answer": answer, "sentence": sentence, "smallest_gain": smallest}


def _untested(reason: str) -> dict[str, Any]:
    return {"answer": "untested", "sentence": f"No verdict on context: {reason}.", "smallest_gain": None}
