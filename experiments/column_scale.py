"""CPU time and memory of a study on a table's columns alone, at ISIC 2024's size and at a tenth of it."""

from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
from typer import Option

from ciffnet.runs.folder import Run
from experiments.costs import Cost, cost_of
from tfrecords_tools._support.files import require_unused
from tfrecords_tools._support.program import run_command
from tfrecords_tools._support.terminal import say, show_table

_ROWS, _PATIENTS, _MOST_LESIONS, _POSITIVES = 401_059, 1_042, 9_184, 400
_NUMBERS, _TELLING = 38, 6
_WORDS = {"tbp_location": 20, "tbp_tile_type": 2}  # and how many classes each has


def _lesion_counts(share: float, rng: np.random.Generator) -> np.ndarray:
    """The rows, the patients and the largest patient all follow `share`."""
    rows, most = round(share * _ROWS), round(share * _MOST_LESIONS)
    weights = rng.lognormal(0, 0.8, round(share * _PATIENTS) - 1).clip(max=2 * np.exp(share * 2))
    return np.append(1 + rng.multinomial(rows - most - len(weights), weights / weights.sum()), most)


def write_table(path: Path, share: float, prefix: str, seed: int) -> None:
    """Each patient has their own usual measurements, and a positive differs from them in a few."""
    rng = np.random.default_rng(seed)
    counts = _lesion_counts(share, rng)
    patient = np.repeat(np.arange(len(counts)), counts)
    target = rng.permutation(len(patient)) < share * _POSITIVES
    values = rng.normal(0, 2, (len(counts), _NUMBERS))[patient] + rng.normal(size=(len(patient), _NUMBERS))
    values[target, :_TELLING] += 1.5
    values[rng.random(len(patient)) < 0.03, 0] = np.nan
    table = pd.DataFrame(values, columns=[f"tbp_{n}" for n in range(_NUMBERS)]).assign(
        isic_id=[f"{prefix}_{n:07}" for n in range(len(patient))],
        patient_id=[f"{prefix}_PATIENT_{n}" for n in patient],
        target=target.astype(int),
        age_approx=5 * rng.integers(4, 17, len(counts))[patient],
        sex=rng.choice(["male", "female"], len(counts))[patient],
    )
    for name, classes in _WORDS.items():
        table[name] = rng.choice([f"class {n}" for n in range(classes)], len(patient))
    table.to_csv(path, index=False, float_format="%.15g")  # ISIC's table has as many digits.


def _job(work: Path, share: float, epochs: int) -> dict[str, Cost]:
    work.mkdir(parents=True)
    table, other, records, run = (work / name for name in ("train.csv", "test.csv", "records", "run"))
    # A child's peak memory starts from its parent's, so this process must stay small.
    with ProcessPoolExecutor(1) as pool:
        list(pool.map(write_table, (table, other), (share, share), ("TRAIN", "TEST"), (0, 1)))
    recipe = "--fold", 0, "--epochs", f"0,{epochs},0", "--set", "inputs=tbp_*"
    return {
        "prepare": cost_of("prepare", "--table", table, "--keep", "tbp_*", "--out", records),
        "train": cost_of("train", "--records", records, "--run", run, *recipe),
        "predict": cost_of("predict", "--run", run, "--table", other, "--out", work / "submission.csv"),
        "evaluate": cost_of("evaluate", "--run", run),
    }


def column_scale(
    out: Annotated[Path, Option(help="A new folder for the tables, records and runs. It takes 1.2 GB.")],
    epochs: int = 12,
    share: Annotated[float, Option(help="Of ISIC 2024's size, for the larger job.")] = 1.0,
) -> None:
    """Prepare 40 columns, train one fold, predict as many new rows, and evaluate."""
    require_unused(out)
    small, large = _job(out / "tenth", share / 10, epochs), _job(out / "whole", share, epochs)
    lines = [
        [
            name,
            *(f"{cost.cpu_seconds:.0f}" for cost in (small[name], large[name])),
            f"{large[name].cpu_seconds / small[name].cpu_seconds:.1f}",
            *(f"{cost.peak_gb:.2f}" for cost in (small[name], large[name])),
        ]
        for name in large
    ]
    header = ["", "a tenth, CPU s", "all, CPU s", "growth", "a tenth, peak GB", "all, peak GB"]
    run = Run(out / "whole" / "run")
    counts = run.images["patient_id"].value_counts()
    show_table(
        header, lines, f"{counts.sum():,} rows, {len(counts):,} patients of up to {counts.max():,} lesions"
    )
    aucs = [(run.summary(0, phase) or {})["auc"] for phase in (1, 2)]
    say(f"After {epochs} epochs, the held-out AUC is {aucs[1]:.3f}. The regression's was {aucs[0]:.3f}.")


if __name__ == "__main__":
    run_command(column_scale)
