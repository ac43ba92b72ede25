"""Does patient context help? The controls, their paired intervals, and the verdict that those support."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ciffnet.evaluation.comparison import WHY_NO_INTERVAL, Comparison
from ciffnet.evaluation.cross_fitting import can_cross_fit, cross_predict, parts
from ciffnet.evaluation.formatting import signed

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
FEWEST_IN_CATEGORY = 10  # A sex or a site with fewer images is too rare to get its own weight.
_WITH_METADATA = ("model_plus_metadata", "no_context_plus_metadata")
# A model can gain without reading a sibling. In this order, these rule out a gain from more training, from
# how the data was collected, from the context layers' capacity, and from a control that got worse.
TO_BEAT = {
    "no_context": "the same recipe with no context",
    "no_context_plus_metadata": "that control when both also get the lesion count and metadata",
    "swapped": "the model with another patient's lesions as context",
    "phase_1": "its own phase 1",
}
_CLAIMS = {
    "helps": "Patient context helps",
    "count": "Patient context shows no gain beyond what lesion count and metadata give",
    "hurts": "Patient context does not help here, and the model is worse for it",
    "no evidence": "These data do not show that patient context helps",
}


def normal_scores(rows: pd.DataFrame, scores: np.ndarray) -> np.ndarray:
    """Each score's rank within its fold, as a normal quantile. No fold's calibration can change it."""
    by_fold = pd.Series(scores).groupby(np.asarray(rows.get("fold", np.zeros(len(rows)))))
    return np.asarray(ndtri((by_fold.rank() - 0.5) / by_fold.transform("size")))


def filled_ages(rows: pd.DataFrame, training: pd.DataFrame) -> pd.Series:
    """An unknown age is the median of the `training` rows, or 0 if they have none."""
    known = training["age"].notna().any()
    return rows["age"].fillna(training["age"].median() if known else 0)


def with_metadata(rows: pd.DataFrame, scores: np.ndarray) -> np.ndarray | None:
    """A logistic regression on the rank, lesion count, age, sex and site, fitted on the other folds."""
    labels = rows["label"].to_numpy()
    part = parts(rows)
    if not can_cross_fit(labels, part):
        return None
    categories = pd.DataFrame({name: _without_rare_values(rows[name]) for name in ("sex", "site")})
    features = np.column_stack(
        [
            normal_scores(rows, scores),
            np.log(rows["count"]),
            filled_ages(rows, rows),
            pd.get_dummies(categories.astype("string"), dummy_na=True),
        ]
    )

    def regress(training: np.ndarray, held_out: np.ndarray) -> np.ndarray:
        model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
        return model.fit(features[training], labels[training]).decision_function(features[held_out])

    return cross_predict(regress, part)


def _without_rare_values(column: pd.Series) -> pd.Series:
    return column.where(column.map(column.value_counts()) >= FEWEST_IN_CATEGORY)


def plus_metadata(rows: pd.DataFrame, model: np.ndarray, no_context: np.ndarray) -> dict[str, np.ndarray]:
    """Both models with count and metadata added, or neither if the regression lacks a class to fit."""
    sides = {"model_plus_metadata": model, "no_context_plus_metadata": no_context}
    fitted = {name: with_metadata(rows, scores) for name, scores in sides.items()}
    return {name: scores for name, scores in fitted.items() if scores is not None}


def compare(rows: pd.DataFrame, scores: dict[str, np.ndarray], resamples: int, seed: int) -> dict[str, Any]:
    """Measure the model and its controls on the same resamples of patients.

    Args:
        rows: The images, as `score_files` describes them.
        scores: The scores of the `model` and of each control, with a row for each seed.
        resamples: The number of resamples.
        seed: The seed of the resamples.

    Returns:
        By name, each one's AUCs and the model's `gain` over it. Where a control is given lesion count and
        metadata, the gain is that of the model with them too.
    """
    compared = Comparison(rows, scores, resamples, seed)
    found = {}
    for name in scores:
        ours = "model_plus_metadata" if name in _WITH_METADATA else "model"
        found[name] = compared.figures(name) | compared.gain(ours, name) | {"gain_of": ours}
    return found


def by_context_size(
    rows: pd.DataFrame, scores: Mapping[int, np.ndarray], resamples: int, seed: int
) -> list[dict[str, Any]]:
    """AUC when at most so many context images are given (the paper's section IV-D4)."""
    compared = Comparison(rows, {str(size): own for size, own in scores.items()}, resamples, seed)
    return [{"images": size, **compared.figures(str(size))} for size in scores]


def verdict(
    controls: dict[str, Any], uses_context: bool, why_no_control: str = "", seeds: int = 1
) -> dict[str, Any]:
    """Say whether a patient's own other lesions made the scores better.

    Context helps only if the model beats each of `TO_BEAT`, with its interval above 0. Since all must pass,
    their number needs no correction.

    Args:
        controls: What `compare` returned.
        uses_context: Whether the model takes any siblings.
        why_no_control: Why there is no control, if there is none.
        seeds: The number of seeds that the intervals cover.

    Returns:
        The `answer`, its `sentence`, and the `smallest_gain` that these data could have shown.
    """
    if reason := _why_untested(controls, uses_context, why_no_control):
        return {"answer": "untested", "sentence": f"No verdict on context: {reason}.", "smallest_gain": None}
    gains = {name: controls[name] for name in TO_BEAT}
    failed = [name for name, one in gains.items() if one["gain_ci"][0] <= 0]
    answer = _answer(gains["no_context"]["gain_ci"], failed)
    first, *others = (
        f"{signed(one['gain'], one['gain_ci'])} over {TO_BEAT[name]}" for name, one in gains.items()
    )
    over = f" over patients and {seeds} seeds" if seeds > 1 else ""
    sentence = f"{_CLAIMS[answer]}."
    if answer == "no evidence" and "no_context" not in failed:
        sentence += f" The model beats its control, but not {' or '.join(TO_BEAT[name] for name in failed)}."
    elif answer == "no evidence":
        sentence += " The model is not shown to beat its control."
    sentence += (
        f" The model's gain in AUC is {first}. It is {'; '.join(others[:-1])}; and {others[-1]}. "
        f"Gains are within folds, with paired 95% intervals{over}."
    )
    # A gain shows once it exceeds the lower half of its interval, and all the gains must show.
    smallest = max(one["gain"] - one["gain_ci"][0] for one in gains.values())
    if answer == "no evidence" and smallest:
        sentence += (
            f" With these data, a true gain of {smallest:.2g} would be detected about half of the time."
        )
    elif answer == "no evidence":
        sentence += " These models rank the lesions identically in every fold."
    return {"answer": answer, "sentence": sentence, "smallest_gain": smallest}


def _why_untested(controls: dict[str, Any], uses_context: bool, why_no_control: str) -> str | None:
    if not uses_context:
        return "this model does not use any"
    if "no_context" not in controls:
        return why_no_control or "there is no control without context"
    if not controls["no_context"]["gain_ci"]:
        return f"too few patients, since {WHY_NO_INTERVAL}"
    if "no_context_plus_metadata" not in controls:
        return "one fold holds all of a class, so count and metadata cannot be fitted on the others"
    if lacking := [words for name, words in TO_BEAT.items() if name not in controls]:
        return f"there are no scores with which to compare the model against {lacking[0]}"
    return None


def _answer(over_control: list[float], failed: list[str]) -> str:
    """From the interval of the gain over the control, and the names of the models that were not beaten."""
    if not failed:
        return "helps"
    if over_control[1] < 0:
        return "hurts"
    # Other patients' lesions are as many as the real ones, so a model that only counts does not beat those.
    if "no_context_plus_metadata" in failed and not {"no_context", "phase_1"} & set(failed):
        return "count"
    return "no evidence"
