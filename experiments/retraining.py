"""How often is the whole verdict right, with the noise of training, on generated cohorts of vectors?"""

from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
from typer import Option

from ciffnet import api
from ciffnet_support.program import run_command
from ciffnet_support.terminal import brief, show_table

_DIMENSIONS, _PREVALENCE, _SIGNAL = 8, 0.08, 1.5
# How much patients differ in the one feature that melanoma raises. Siblings can show that offset.
OFFSETS = {"useless": 0.0, "helps a little": 0.7}
ANSWERS = ("helps", "count", "no evidence", "hurts")


def vector_cohort(patients: int, offset: float, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Labels are independent. Patients also differ in all other features, which say nothing of the label."""
    rng = np.random.default_rng(seed)
    patient = np.repeat(np.arange(patients), rng.integers(5, 16, patients))
    target = (rng.random(len(patient)) < _PREVALENCE).astype(int)
    offsets = rng.normal(size=(patients, _DIMENSIONS)) * [offset, *[1] * (_DIMENSIONS - 1)]
    features = offsets[patient] + rng.normal(size=(len(patient), _DIMENSIONS))
    features[:, 0] += _SIGNAL * target
    names = [f"SYNTHETIC_{n}" for n in range(len(patient))]
    return pd.DataFrame({"image_name": names, "patient_id": patient, "target": target}), features


def _verdict(out: Path, patients: int, folds: int, offset: float, seed: int) -> tuple[str, float]:
    folder, (table, features) = out / f"{offset}-{seed}", vector_cohort(patients, offset, seed)
    with brief():
        api.prepare(features=features, table=table, out=folder / "records", folds=folds)
        api.train(folder / "records", folder / "run", controls=True, seed=seed)
    result = api.evaluate(folder / "run")
    return result["verdict"]["answer"], result["controls"]["no_context"]["gain"]


def retraining(
    out: Annotated[Path, Option(help="The folder to work in.")],
    useless: Annotated[int, Option(min=1, help="Cohorts where context is useless.")] = 40,
    helpful: Annotated[int, Option(min=1, help="Cohorts where it helps a little.")] = 20,
    patients: int = 200,
    folds: int = 2,
    first_seed: int = 0,
    processes: Annotated[int, Option(min=1)] = 2,
) -> None:
    """Train each cohort and its control with the defaults, and count the verdicts. Repeating it resumes."""
    lines = []
    with ProcessPoolExecutor(processes, get_context("spawn")) as pool:
        for (name, offset), count in zip(OFFSETS.items(), (useless, helpful), strict=True):
            work = partial(_verdict, out, patients, folds, offset)
            answers, gains = zip(*pool.map(work, range(first_seed, first_seed + count)), strict=True)
            lines.append([name, count, *(Counter(answers)[one] for one in ANSWERS), f"{np.mean(gains):+.4f}"])
    show_table(["context is", "cohorts", *ANSWERS, "mean gain"], lines)


if __name__ == "__main__":
    run_command(retraining)
