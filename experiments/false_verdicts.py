"""How often is `helps` said where context cannot help, although the model may well beat its control?

In every cohort, lesions are independent and are assigned to patients at random.
"""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
from typer import Option

from ciffnet import api
from tfrecords_tools._support.program import run_command
from tfrecords_tools._support.terminal import brief, show_table
from tfrecords_tools.tables.table import read_table

Cohort = tuple[pd.DataFrame, np.ndarray]
_LESIONS, _PER_PATIENT, _PREVALENCE = 2000, 10, 0.08
_OVERFITTING = "a control that overfits"
# Without a penalty or dropout, both sides memorise the training set, and fall below phase 1.
_SETTINGS: dict[str, dict[str, Any]] = {
    _OVERFITTING: {"weight_decay": 0.0, "dropout": 0.0, "monitor": "train", "contrast": False}
}


def _with_patients(features: np.ndarray, labels: np.ndarray) -> Cohort:
    """Assign the lesions, which must be in random order, to patients."""
    rows = np.arange(len(labels))
    names = [f"SYNTHETIC_{row}" for row in rows]
    table = {"image_name": names, "patient_id": rows // _PER_PATIENT, "target": labels.astype(int)}
    return pd.DataFrame(table), features


def _more_spread(seed: int) -> Cohort:
    rng = np.random.default_rng([seed, 0])
    labels, features = rng.random(_LESIONS) < _PREVALENCE, rng.normal(size=(_LESIONS, 32))
    features[labels] *= 1.3
    features[labels, :4] += 0.7
    return _with_patients(features, labels)


def _non_linear(seed: int) -> Cohort:
    rng = np.random.default_rng([seed, 1])
    features = rng.normal(size=(_LESIONS, 8))
    risk = features[:, 0] * features[:, 1] + np.abs(features[:, 2]) + rng.normal(0, 0.5, _LESIONS)
    return _with_patients(features, risk > np.quantile(risk, 1 - _PREVALENCE))


def _weak_signal_in_noise(seed: int) -> Cohort:
    rng = np.random.default_rng([seed, 2])
    labels, features = rng.random(_LESIONS) < _PREVALENCE, rng.normal(size=(_LESIONS, 64))
    features[labels, :4] += 0.6
    return _with_patients(features, labels)


def _real(features: Path, table: Path, seed: int) -> Cohort:
    """One image of each of some lesions."""
    with np.load(features) as stored:
        vectors = pd.DataFrame(stored["features"], stored["image_name"])
    rows = read_table([table]).rows.sample(frac=1, random_state=seed)
    rows = rows[(rows["lesion_id"] == "") | ~rows["lesion_id"].duplicated()][:_LESIONS]
    return _with_patients(vectors.loc[rows["image_name"]].to_numpy(), rows["target"].to_numpy())


USELESS: dict[str, Callable[[int], Cohort]] = {
    "positives more spread": _more_spread,
    "positives differ non-linearly": _non_linear,
    _OVERFITTING: _weak_signal_in_noise,
}


def _outcome(out: Path, kind: str, make: Callable[[int], Cohort], seed: int) -> dict[str, bool]:
    folder, (table, features) = out / f"{kind}-{seed}", make(seed)
    with brief():
        api.prepare(features=features, table=table, out=folder / "records", folds=2)
        api.train(folder / "records", folder / "run", controls=True, seed=seed, **_SETTINGS.get(kind, {}))
    result = api.evaluate(folder / "run")
    controls = result["controls"]
    return {
        "control below phase 1": controls["no_context"]["auc"] < controls["phase_1"]["auc"],
        "beats its control": all(
            controls[name]["gain_ci"][0] > 0 for name in ("no_context", "no_context_plus_metadata")
        ),
        "helps": result["verdict"]["answer"] == "helps",
    }


def false_verdicts(
    out: Annotated[Path, Option(help="The folder to work in.")],
    features: Annotated[
        list[Path] | None, Option(help="An .npz of real images' features. Repeatable.")
    ] = None,
    table: Annotated[Path | None, Option(help="Their labels.")] = None,
    cohorts: Annotated[int, Option(min=1, help="Of each kind.")] = 14,
    processes: Annotated[int, Option(min=1)] = 2,
) -> None:
    """Train each cohort and its control, and count the verdicts. Repeating it resumes."""
    if features and not table:
        raise api.InputError("--features needs the --table that has their labels.")
    kinds = USELESS | {path.stem: partial(_real, path, table or Path()) for path in features or []}
    lines = []
    with ProcessPoolExecutor(processes, get_context("spawn")) as pool:
        for kind, make in kinds.items():
            counts: Counter[str] = Counter()
            for outcome in pool.map(partial(_outcome, out, kind, make), range(cohorts)):
                counts.update(outcome)
            lines.append([kind, cohorts, *map(int, counts.values())])
    show_table(["cohort", "cohorts", *counts], lines)


if __name__ == "__main__":
    run_command(false_verdicts)
