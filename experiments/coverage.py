"""How often do the 95% intervals hold the truth? `intervals.FEWEST_PATIENTS` rests on the answer."""

from typing import Annotated

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri
from typer import Option

from ciffnet import api
from ciffnet.evaluation.comparison import WITHIN, Comparison
from ciffnet.evaluation.metrics import LEAST_SENSITIVITY, MEASURES
from tfrecords_tools._support.program import run_command
from tfrecords_tools._support.terminal import say
from tfrecords_tools.tables.output import to_markdown

FIGURES = ("auc", WITHIN, "gain", "average_precision", "pauc")
POSITIVE_PATIENTS = (1, 2, 3, 5, 10, 20, 50, 100)
TRUE_AUCS = {"moderate": 0.75, "high": 0.95}
TRUE_GAIN = 0.03
SEEDS = (2, 3, 5)
SEED_NOISES = (0.0, 0.1)
LESIONS_WITHOUT_PATIENTS = (80, 400)
_LESIONS = 4
_FOLDS = 5


def separation(auc: float) -> float:
    """The distance between two unit normal distributions that gives this AUC."""
    return float(np.sqrt(2) * ndtri(auc))


def truth(auc: float, prevalence: float) -> dict[str, float]:
    """Each metric's true value, where both classes' scores are normal with a variance of 1."""
    sensitivity = (np.arange(20_000) + 0.5) / 20_000
    false_positive_rate = ndtr(ndtri(sensitivity) - separation(auc))
    true_positives = prevalence * sensitivity
    false_positives = (1 - prevalence) * false_positive_rate
    return {
        "auc": auc,
        WITHIN: auc,
        "average_precision": float(np.mean(true_positives / (true_positives + false_positives))),
        "pauc": float(np.mean((1 - false_positive_rate) * (sensitivity > LEAST_SENSITIVITY))),
    }


def simulate(positive_patients: int, trials: int, seed: int = 0) -> dict[str, dict[str, float]]:
    """The share of cohorts whose interval holds the truth, by model and figure.

    Every third positive patient has two positives. A patient's lesions share half of their noise's
    variance. Each model's gain is over a weaker one that shares 80% of it.
    """
    rng, patients = np.random.default_rng([seed, positive_patients]), 50 + 2 * positive_patients
    patient, lesion = np.divmod(np.arange(patients * _LESIONS), _LESIONS)
    label = (patient < positive_patients) & (lesion <= (patient % 3 == 2))
    rows = pd.DataFrame({"patient_id": patient, "label": label, "fold": patient % _FOLDS})
    shape = (3, trials)
    noises = rng.normal(size=(*shape, patients))[..., patient] + rng.normal(size=(*shape, len(rows)))
    ours, theirs = np.sqrt(0.4) * noises[0] + np.sqrt(0.1) * noises[1:]
    truths = {name: truth(auc, label.mean()) | {"gain": TRUE_GAIN} for name, auc in TRUE_AUCS.items()}
    covered = {name: dict.fromkeys(FIGURES, 0) for name in TRUE_AUCS}
    for trial in range(trials):
        scores = {name: ours[trial] + separation(auc) * label for name, auc in TRUE_AUCS.items()}
        for name, auc in TRUE_AUCS.items():
            scores[f"weaker {name}"] = theirs[trial] + separation(auc - TRUE_GAIN) * label
        compared = Comparison(rows, scores, 100, trial, fewest=1)
        for name in TRUE_AUCS:
            found = compared.figures(name, (*MEASURES, WITHIN)) | compared.gain(name, f"weaker {name}")
            for key, true in truths[name].items():
                low, high = found[f"{key}_ci"]
                covered[name][key] += low <= true <= high
    return {name: {key: hits / trials for key, hits in one.items()} for name, one in covered.items()}


def several_images(lesions: int, trials: int, seed: int = 0) -> dict[str, float]:
    """Simulate tables with lesion ids and no patient ids, and pass each through `evaluate`.

    Every fifth lesion is positive, and each has one to eight images, which share 80% of their noise.

    Args:
        lesions: The number of lesions in each table.
        trials: The number of tables.
        seed: The seed of the simulation.

    Returns:
        The share of tables in which the interval of AUC holds the truth, with and without the lesion ids.
    """
    rng, true = np.random.default_rng([seed, lesions]), TRUE_AUCS["moderate"]
    covered = {"with lesion ids": 0, "without": 0}
    for trial in range(trials):
        lesion = np.repeat(np.arange(lesions), rng.integers(1, 9, lesions))
        table = pd.DataFrame({"lesion_id": lesion, "target": (lesion % 5 == 0).astype(int)})
        table["image_name"] = [f"SYNTHETIC_{row}" for row in table.index]
        noise = np.sqrt(0.8) * rng.normal(size=lesions)[lesion] + np.sqrt(0.2) * rng.normal(size=len(lesion))
        scores = table[["image_name"]].assign(score=noise + separation(true) * table["target"])
        for name, given in zip(covered, (table, table.drop(columns="lesion_id")), strict=True):
            low, high = api.evaluate(predictions=scores, table=given, resamples=200, seed=trial)["auc_ci"]
            covered[name] += low <= true <= high
    return {name: hits / trials for name, hits in covered.items()}


def false_gains(seeds: int, noise: float, trials: int, seed: int = 0) -> dict[str, float]:
    """The share of cohorts in which two equally good recipes are shown to differ, by what is resampled.

    Each training moves its model's separation of the classes by a draw whose deviation is `noise`.
    """
    rng = np.random.default_rng([seed, seeds])
    patient = np.arange(200 * _LESIONS) // _LESIONS
    label = np.arange(len(patient)) % (2 * _LESIONS) == 0
    rows = pd.DataFrame({"patient_id": patient, "label": label})
    wrong = {"patients alone": 0, "patients and seeds": 0}
    for trial in range(trials):
        quality = separation(0.8) + noise * rng.normal(size=(2, seeds, 1))
        scores = rng.normal(size=len(rows)) + 0.2 * rng.normal(size=(2, seeds, len(rows))) + quality * label
        for kind, (ours, theirs) in zip(wrong, (scores.mean(axis=1), scores), strict=True):
            compared = Comparison(rows, {"ours": ours, "theirs": theirs}, 100, trial)
            low, high = compared.gain("ours", "theirs")["gain_ci"]
            wrong[kind] += not low <= 0 <= high
    return {kind: count / trials for kind, count in wrong.items()}


def coverage(
    trials: Annotated[int, Option(min=1, help="Cohorts of each size.")] = 600,
    seed: Annotated[int, Option(min=0)] = 0,
) -> None:
    """Print the intervals' coverage in simulated cohorts, in percent, with no limit on their size."""
    found = [simulate(patients, trials, seed) for patients in POSITIVE_PATIENTS]
    lines = [
        [f"`{key}`", auc, *(f"{100 * one[name][key]:.0f}" for one in found)]
        for key in FIGURES
        for name, auc in TRUE_AUCS.items()
    ]
    say(to_markdown(["Positive patients:", "True AUC", *map(str, POSITIVE_PATIENTS)], lines))

    lines = []
    for noise in SEED_NOISES:
        by_seeds = [false_gains(seeds, noise, trials, seed) for seeds in SEEDS]
        lines += [[kind, noise, *(f"{100 * one[kind]:.1f}" for one in by_seeds)] for kind in by_seeds[0]]
    say(to_markdown(["False gains, covering", "Noise", *(f"{seeds} seeds" for seeds in SEEDS)], lines))

    lines = []
    for lesions in LESIONS_WITHOUT_PATIENTS:
        shares = several_images(lesions, trials, seed)
        lines.append([str(lesions), *(f"{100 * share:.1f}" for share in shares.values())])
    say(to_markdown(["Lesions, each with several images", *shares], lines))


if __name__ == "__main__":
    run_command(coverage)
