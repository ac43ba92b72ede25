"""Time and memory of the whole job at ISIC 2020's size, and at a tenth of it, on generated images."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import numpy as np
import pandas as pd
from typer import Option

from ciffnet.data.synthetic import draw_lesion
from ciffnet.runs.folder import Run
from experiments.costs import Cost, cost_of
from tfrecords_tools._support.program import run_command
from tfrecords_tools._support.terminal import progress, say, show_table


def _job(tables: dict[str, pd.DataFrame], images: Path, work: Path, size: int) -> dict[str, Cost]:
    work.mkdir()
    costs, run = {}, ("--run", work / "run")
    for name, table in tables.items():
        table.to_csv(work / f"{name}.csv", index=False)
        inputs = "--images", images, "--table", work / f"{name}.csv"
        costs[f"prepare {name}"] = cost_of("prepare", *inputs, "--out", work / name, "--size", size)
    recipe = "--backbone", "tiny", "--epochs", "2,2,2", "--fold", 0
    costs["train"] = cost_of("train", "--records", work / "train", *run, *recipe)
    costs["predict"] = cost_of("predict", *run, "--records", work / "test", "--out", work / "submission.csv")
    return costs


def full_scale(
    tables: Annotated[Path, Option(help="The folder of train.csv, test.csv and sample_submission.csv.")],
    size: int = 64,
) -> None:
    """Prepare, train `tiny` for two epochs of each phase on one fold, and predict."""
    whole = {name: pd.read_csv(tables / f"{name}.csv") for name in ("train", "test")}
    tenth = {name: t[t["patient_id"].isin(np.unique(t["patient_id"])[::10])] for name, t in whole.items()}
    rows, rng = pd.concat(whole.values()), np.random.default_rng(0)
    with TemporaryDirectory() as scratch:
        images = Path(scratch, "images")
        images.mkdir()
        with progress("Generating images", len(rows)) as advance:
            for name, target in zip(rows["image_name"], rows["target"], strict=True):
                lesion = draw_lesion(rng.uniform(0, 7), target == 1, np.array([226, 188, 168]), size, rng)
                lesion.save(images / f"{name}.jpg")
                advance(1)
        small, large = (
            _job(tenth, images, Path(scratch, "a"), size),
            _job(whole, images, Path(scratch, "b"), size),
        )
        written = pd.read_csv(Path(scratch, "b", "submission.csv"))
        traces = [Run(Path(scratch, "b", "run")).history(0, phase)["traces"].tolist() for phase in (1, 2, 3)]
    show_table(
        ["", "a tenth, s", "all, s", "growth", "peak GB"],
        [
            [k, f"{small[k].seconds:.0f}", f"{s:.0f}", f"{s / small[k].seconds:.1f}", f"{gb:.2f}"]
            for k, (s, _, gb) in large.items()
        ],
        f"{len(rows)} images, against {sum(map(len, tenth.values()))}",
    )
    sample = pd.read_csv(tables / "sample_submission.csv")
    same = list(written) == list(sample) and written["image_name"].equals(sample["image_name"])
    say(f"The submission has exactly the sample's rows and columns: {same}.")
    say(f"Traces of each phase's step, after each epoch: {traces}.")


if __name__ == "__main__":
    run_command(full_scale)
