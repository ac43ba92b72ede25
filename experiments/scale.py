"""Time and memory of whole studies on generated data, at an ISIC challenge's size and at a tenth of it."""

import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, NamedTuple

import numpy as np
import pandas as pd
from typer import Option

from ciffnet.data.synthetic import draw_lesion
from ciffnet.runs.folder import Run
from tfrecords_tools._support.errors import RunError
from tfrecords_tools._support.files import require_unused
from tfrecords_tools._support.program import run_command
from tfrecords_tools._support.terminal import progress, say, show_table

# The size of ISIC 2024's table.
_ROWS = 401_059
_PATIENTS = 1_042
_MAX_LESIONS = 9_184  # of one patient
_POSITIVES = 400
_NUMERIC_COLUMNS = 38
_INFORMATIVE_COLUMNS = 6
_CATEGORICAL_COLUMNS = {"tbp_location": 20, "tbp_tile_type": 2}  # with the number of classes of each


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float  # Other work on the machine changes these less.
    peak_gb: float


def _cost_of(*arguments: object) -> Cost:
    """Run `ciffnet` with these arguments, in a process of its own."""
    started = time.monotonic()
    process = subprocess.Popen(
        [sys.executable, "-m", "ciffnet", *map(str, arguments)], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RunError(f"`ciffnet {arguments[0]}` failed.")
    return Cost(time.monotonic() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9)


def _show_costs(tenth: dict[str, Cost], whole: dict[str, Cost], title: str) -> None:
    lines = []
    for command, large in whole.items():
        small = tenth[command]
        for size, cost in ("a tenth", small), ("all", large):
            growth = f"{cost.cpu_seconds / small.cpu_seconds:.1f}"
            times = f"{cost.seconds:.0f}", f"{cost.cpu_seconds:.0f}"
            lines.append([command, size, *times, growth, f"{cost.peak_gb:.2f}"])
    show_table(["", "size", "seconds", "CPU seconds", "over a tenth's", "peak GB"], lines, title)


def isic_2020(
    tables: Annotated[Path, Option(help="The folder of train.csv, test.csv and sample_submission.csv.")],
    size: Annotated[int, Option(help="The side of the generated images.")] = 64,
) -> None:
    """Prepare generated images, train `tiny` for two epochs of each phase on one fold, and predict."""
    whole = {name: pd.read_csv(tables / f"{name}.csv") for name in ("train", "test")}
    tenth = {name: _every_tenth_patient(table) for name, table in whole.items()}
    rows = pd.concat(whole.values())
    with TemporaryDirectory() as scratch:
        images = Path(scratch, "images")
        _write_images(rows, images, size)
        small = _study_of_images(tenth, images, Path(scratch, "tenth"), size)
        large = _study_of_images(whole, images, Path(scratch, "whole"), size)
        submission = pd.read_csv(Path(scratch, "whole", "submission.csv"))
    _show_costs(small, large, f"{len(rows):,} images, against {sum(map(len, tenth.values())):,}")
    sample = pd.read_csv(tables / "sample_submission.csv")
    same = list(submission) == list(sample) and submission["image_name"].equals(sample["image_name"])
    say(f"The submission has exactly the sample's rows and columns: {same}.")


def _every_tenth_patient(table: pd.DataFrame) -> pd.DataFrame:
    return table[table["patient_id"].isin(np.unique(table["patient_id"])[::10])]


def _write_images(rows: pd.DataFrame, folder: Path, size: int) -> None:
    folder.mkdir()
    rng = np.random.default_rng(0)
    with progress("Generating images", len(rows)) as advance:
        for name, target in zip(rows["image_name"], rows["target"], strict=True):
            lesion = draw_lesion(rng.uniform(0, 7), target == 1, np.array([226, 188, 168]), size, rng)
            lesion.save(folder / f"{name}.jpg")
            advance(1)


def _study_of_images(tables: dict[str, pd.DataFrame], images: Path, work: Path, size: int) -> dict[str, Cost]:
    work.mkdir()
    costs = {}
    for name, table in tables.items():
        table.to_csv(work / f"{name}.csv", index=False)
        inputs = "--images", images, "--table", work / f"{name}.csv"
        costs[f"prepare {name}"] = _cost_of("prepare", *inputs, "--out", work / name, "--size", size)
    run = "--run", work / "run"
    recipe = "--backbone", "tiny", "--epochs", "2,2,2", "--fold", 0
    costs["train"] = _cost_of("train", "--records", work / "train", *run, *recipe)
    costs["predict"] = _cost_of("predict", *run, "--records", work / "test", "--out", work / "submission.csv")
    return costs


def isic_2024(
    out: Annotated[Path, Option(help="A new folder for the tables, records and runs. It takes 1.2 GB.")],
    epochs: int = 12,
    share: Annotated[float, Option(help="The fraction of ISIC 2024's size, for the larger study.")] = 1.0,
) -> None:
    """Prepare a table of 40 columns with no images, train one fold, predict as many rows, and evaluate."""
    require_unused(out)
    small = _study_of_columns(out / "tenth", share / 10, epochs)
    large = _study_of_columns(out / "whole", share, epochs)
    run = Run(out / "whole" / "run")
    counts = run.images["patient_id"].value_counts()
    title = f"{counts.sum():,} rows, {len(counts):,} patients of up to {counts.max():,} lesions"
    _show_costs(small, large, title)
    aucs = [(run.summary(0, phase) or {})["auc"] for phase in (1, 2)]
    say(f"After {epochs} epochs, the held-out AUC is {aucs[1]:.3f}. The regression's was {aucs[0]:.3f}.")


def _lesion_counts(share: float, rng: np.random.Generator) -> np.ndarray:
    """The rows, the patients and the largest patient all follow `share`."""
    rows, largest = round(share * _ROWS), round(share * _MAX_LESIONS)
    weights = rng.lognormal(0, 0.8, round(share * _PATIENTS) - 1).clip(max=2 * np.exp(share * 2))
    return np.append(1 + rng.multinomial(rows - largest - len(weights), weights / weights.sum()), largest)


def _write_table(path: Path, share: float, prefix: str, seed: int) -> None:
    """Each patient has their own usual measurements, and a positive differs from them in a few."""
    rng = np.random.default_rng(seed)
    counts = _lesion_counts(share, rng)
    patient = np.repeat(np.arange(len(counts)), counts)
    target = rng.permutation(len(patient)) < share * _POSITIVES
    usual = rng.normal(0, 2, (len(counts), _NUMERIC_COLUMNS))
    values = usual[patient] + rng.normal(size=(len(patient), _NUMERIC_COLUMNS))
    values[target, :_INFORMATIVE_COLUMNS] += 1.5
    values[rng.random(len(patient)) < 0.03, 0] = np.nan
    table = pd.DataFrame(values, columns=[f"tbp_{n}" for n in range(_NUMERIC_COLUMNS)]).assign(
        isic_id=[f"{prefix}_{n:07}" for n in range(len(patient))],
        patient_id=[f"{prefix}_PATIENT_{n}" for n in patient],
        target=target.astype(int),
        age_approx=5 * rng.integers(4, 17, len(counts))[patient],
        sex=rng.choice(["male", "female"], len(counts))[patient],
    )
    for name, classes in _CATEGORICAL_COLUMNS.items():
        table[name] = rng.choice([f"class {n}" for n in range(classes)], len(patient))
    table.to_csv(path, index=False, float_format="%.15g")  # ISIC's table has as many digits.


def _study_of_columns(work: Path, share: float, epochs: int) -> dict[str, Cost]:
    work.mkdir(parents=True)
    table, other, records, run = (work / name for name in ("train.csv", "test.csv", "records", "run"))
    # A child's peak memory starts from its parent's, so this process must stay small.
    with ProcessPoolExecutor(1) as pool:
        list(pool.map(_write_table, (table, other), (share, share), ("TRAIN", "TEST"), (0, 1)))
    recipe = "--fold", 0, "--epochs", f"0,{epochs},0", "--set", "inputs=tbp_*"
    return {
        "prepare": _cost_of("prepare", "--table", table, "--keep", "tbp_*", "--out", records),
        "train": _cost_of("train", "--records", records, "--run", run, *recipe),
        "predict": _cost_of("predict", "--run", run, "--table", other, "--out", work / "submission.csv"),
        "evaluate": _cost_of("evaluate", "--run", run),
    }


if __name__ == "__main__":
    run_command(isic_2020, isic_2024)
