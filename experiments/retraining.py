"""How often is the whole verdict right, on generated cohorts that are each trained with several seeds?"""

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
from tfrecords_tools._support.program import run_command
from tfrecords_tools._support.terminal import brief, show_table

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


def _verdicts(
    out: Path, patients: int, folds: int, seeds: int, offset: float, cohort: int
) -> list[tuple[str, float]]:
    """The answer and the gain of all the seeds together, and then of each alone."""
    folder, (table, features) = out / f"{offset}-{cohort}", vector_cohort(patients, offset, cohort)
    runs = [folder / f"seed{number}" for number in range(seeds)]
    with brief():
        api.prepare(features=features, table=table, out=folder / "records", folds=folds)
        for number, run in enumerate(runs):
            api.train(folder / "records", run, controls=True, seed=cohort * seeds + number)
    results = [api.evaluate(runs), *map(api.evaluate, runs)]
    return [(one["verdict"]["answer"], one["controls"]["no_context"]["gain"]) for one in results]


def retraining(
    out: Annotated[Path, Option(help="The folder to work in.")],
    useless: Annotated[int, Option(min=1, help="Cohorts where context is useless.")] = 40,
    helpful: Annotated[int, Option(min=1, help="Cohorts where it helps a little.")] = 20,
    patients: int = 200,
    folds: int = 2,
    seeds: Annotated[int, Option(min=1, help="Trainings of each cohort.")] = 3,
    first_seed: Annotated[int, Option(help="The seed of the first cohort.")] = 0,
    processes: Annotated[int, Option(min=1)] = 2,
) -> None:
    """Train each cohort and its control with the defaults, and count the verdicts. Repeating it resumes."""
    lines = []
    with ProcessPoolExecutor(processes, get_context("spawn")) as pool:
        for (name, offset), count in zip(OFFSETS.items(), (useless, helpful), strict=True):
            work = partial(_verdicts, out, patients, folds, seeds, offset)
            cohorts = list(pool.map(work, range(first_seed, first_seed + count)))
            alone = [verdict for cohort in cohorts for verdict in cohort[1:]]
            together = [cohort[0] for cohort in cohorts]
            for number, verdicts in {1: alone, seeds: together}.items():
                answers, gains = zip(*verdicts, strict=True)
                counts = [Counter(answers)[one] for one in ANSWERS]
                lines.append([name, number, len(verdicts), *counts, f"{np.mean(gains):+.4f}"])
    show_table(["context is", "seeds", "verdicts", *ANSWERS, "mean gain"], lines)


if __name__ == "__main__":
    run_command(retraining)
