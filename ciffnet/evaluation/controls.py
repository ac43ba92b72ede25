"""Does context help? The controls, their paired intervals, and the sentence that those support."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logit
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ciffnet.evaluation.folds import parts
from ciffnet.evaluation.intervals import Interval, interval, resampled
from ciffnet.evaluation.metrics import auc

NAMES = {
    "model": "the model",
    "no_context": "retrained with no context",
    "no_context_plus_metadata": "that, plus count and metadata",
    "count_only": "lesion count alone",
    "phase_1": "phase 1",
    "masked": "the model, context masked",
    "swapped": "the model, another patient's context",
}


def with_metadata(rows: pd.DataFrame, scores: np.ndarray) -> np.ndarray | None:
    """A logistic regression on the score, lesion count, age, sex and site, fitted on the other folds."""
    common = {
        name: rows[name].where(rows[name].map(rows[name].value_counts()) >= 10) for name in ("sex", "site")
    }
    features = np.column_stack(
        [
            logit(np.clip(scores, 1e-15, 1 - 1e-15)),
            np.log(rows["count"]),
            rows["age"].fillna(rows["age"].median()).fillna(0),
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


def compare(rows: pd.DataFrame, scores: dict[str, np.ndarray], resamples: int, seed: int) -> dict[str, Any]:
    """Each one's AUC, and the model's gain over it, with intervals from the same resamples."""
    samples = resampled(rows["label"], scores, rows["patient_id"], resamples, seed)
    aucs = {name: auc(rows["label"], values) for name, values in scores.items()}
    ours = aucs["model"]
    return {
        name: {
            "auc": theirs,
            "auc_ci": interval(samples[name]["auc"]),
            "gain": None if ours is None or theirs is None else ours - theirs,
            "gain_ci": interval(samples["model"]["auc"] - samples[name]["auc"]),
        }
        for name, theirs in aucs.items()
    }


def by_context_size(rows: pd.DataFrame, context: int, resamples: int, seed: int) -> list[dict[str, Any]]:
    """AUC when at most so many context images are given (the paper's section IV-D4)."""
    sizes = {name: int(name.removeprefix("context_")) for name in rows if name.startswith("context_")}
    sizes = {"masked": 0, **sizes, "target": context}
    samples = resampled(
        rows["label"], {name: rows[name] for name in sizes}, rows["patient_id"], resamples, seed
    )
    return [
        {"images": size, "auc": auc(rows["label"], rows[name]), "auc_ci": interval(samples[name]["auc"])}
        for name, size in sizes.items()
    ]


def signed(gain: float | None, bounds: Interval) -> str:
    if gain is None or bounds is None:
        return "undefined"
    return f"{gain:+.3f} ({bounds[0]:+.3f} to {bounds[1]:+.3f})"


def verdict(controls: dict[str, Any], uses_context: bool) -> dict[str, str]:
    """Context helps only if the gain's interval lies above 0 against both retrained controls."""
    plain, informed = controls.get("no_context"), controls.get("no_context_plus_metadata")
    if not uses_context:
        return {"answer": "untested", "sentence": "No verdict on context: this model does not use any."}
    if plain is None:
        sentence = (
            "No verdict on context: add the no-context control for these folds with `train --controls`."
        )
        return {"answer": "untested", "sentence": sentence}
    if not (informed and plain["gain_ci"] and informed["gain_ci"]):
        return {"answer": "untested", "sentence": "No verdict on context: too few patients of each class."}
    if plain["gain_ci"][0] > 0 and informed["gain_ci"][0] > 0:
        answer, claim = "helps", "Patient context helps"
    elif plain["gain_ci"][1] < 0:
        answer, claim = "hurts", "Patient context does not help here, and the model is worse for it"
    elif plain["gain_ci"][0] > 0 or informed["gain_ci"][1] < 0:
        answer, claim = "count", "Patient context shows no gain beyond what lesion count and metadata give"
    else:
        answer, claim = "no evidence", "These data do not show that patient context helps"
    first, second = (signed(one["gain"], one["gain_ci"]) for one in (plain, informed))
    return {
        "answer": answer,
        "sentence": f"{claim}: AUC changes by {first} against the same recipe with no context, and by "
        f"{second} against that plus count and metadata (paired 95% intervals).",
    }
