"""Do phases 2 and 3 leave a model alone where context is useless, and find context where it exists?

`harm` deals real lesions to made-up patients. `context` generates cohorts in which only the siblings reveal a
melanoma. Both train one fold, and score its held-out patients. Repeating a command resumes it.
"""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
from PIL import Image
from typer import Option

from ciffnet import api
from ciffnet.config import parse_settings
from ciffnet.data.synthetic import draw_lesion
from tfrecords_tools._support.program import run_command
from tfrecords_tools._support.terminal import brief, show_table
from tfrecords_tools.tables.table import read_table

Out = Annotated[Path, Option(help="The folder to work in.")]
Settings = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="As for `train`.")]
Processes = Annotated[int, Option(min=1)]
Prepare = Callable[[Path, int], object]  # writes `records` in a folder, from a seed

_PER_PATIENT, _MOST_SCORED_NEGATIVES = 10, 2500
_HEADER = [
    "cohort",
    "draws",
    "phase 1",
    "phase 3",
    "lowest",
    "mean change",
    "worst change",
    "later phase kept",
]


def _real_lesions(
    table: Path,
    features: Path | None,
    images: Path | None,
    size: int,
    melanomas: int,
    folder: Path,
    seed: int,
) -> None:
    """One image of each lesion. Fold 1 has so many melanomas and eight times as many others, to train on."""
    rows = read_table([table]).rows.sample(frac=1, random_state=seed)
    rows = rows[(rows["lesion_id"] == "") | ~rows["lesion_id"].duplicated()]
    place, is_positive = rows.groupby("target").cumcount(), rows["target"] == 1
    rows = rows.assign(fold=(place < np.where(is_positive, melanomas, 8 * melanomas)).astype(int))
    rows = rows[is_positive | (place < 8 * melanomas + _MOST_SCORED_NEGATIVES)]
    rows = rows.sample(frac=1, random_state=seed)  # Otherwise the last patients would have only melanomas.
    patient = rows["fold"].astype(str) + "-" + (rows.groupby("fold").cumcount() // _PER_PATIENT).astype(str)
    drawn = rows[["image_name", "target", "fold"]].assign(patient_id=patient)
    if features:
        with np.load(features) as stored:
            vectors = pd.DataFrame(stored["features"], stored["image_name"]).loc[drawn["image_name"]]
        api.prepare(features=vectors.to_numpy(), table=drawn, out=folder / "records")
    else:
        try:
            api.prepare(images, drawn, folder / "records", size=size)
        except api.InputError as error:
            if "fold column splits" not in str(error):
                raise
            # A few lesions have two ids. If a draw puts one on both sides, another draw takes its place.
            _real_lesions(table, features, images, size, melanomas, folder, seed + 1000)


def _patients(lesions: int, melanomas: int, one_label: bool, rng: np.random.Generator) -> pd.DataFrame:
    """With `one_label`, each patient has one lesion with a label, and the others are benign."""
    rows = np.arange(lesions)
    names = [f"SYNTHETIC_{row}" for row in rows]
    labelled = rows[::_PER_PATIENT] if one_label else rows
    target = pd.Series(rng.permutation(len(labelled)) < melanomas, labelled, "Int64").reindex(rows)
    return pd.DataFrame({"image_name": names, "patient_id": rows // _PER_PATIENT, "target": target})


def _odd_vectors(
    lesions: int, melanomas: int, noise: int, folder: Path, seed: int, one_label: bool = False
) -> None:
    """In 16 features, a melanoma is an ordinary lesion of another patient. So many more are only `noise`."""
    rng = np.random.default_rng(seed)
    table = _patients(lesions, melanomas, one_label, rng)
    vectors = rng.normal(size=(lesions, 16))[table["patient_id"]]
    vectors[table["target"].isin([1])] = rng.normal(size=(melanomas, 16))
    vectors = np.hstack([vectors + rng.normal(0, 0.3, vectors.shape), rng.normal(size=(lesions, noise))])
    api.prepare(features=vectors, table=table, out=folder / "records")


def _odd_images(
    lesions: int, melanomas: int, is_marked: bool, folder: Path, seed: int, one_label: bool = False
) -> None:
    """A melanoma has the opposite of its patient's colour. A marked image has a pattern of its own too."""
    rng = np.random.default_rng(seed)
    table, hues = _patients(lesions, melanomas, one_label, rng), rng.uniform(0, 2 * np.pi, lesions)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for name, patient, target in table.fillna(0).itertuples(index=False):
        hue = hues[patient] + rng.normal(0, 0.2) + np.pi * target
        pixels = np.asarray(draw_lesion(hue, False, np.array([226, 188, 168]), 32, rng))
        if is_marked:
            pixels = np.clip(pixels + np.kron(rng.normal(0, 20, (8, 8, 3)), np.ones((4, 4, 1))), 0, 255)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / "images" / f"{name}.jpg", quality=95)
    api.prepare(folder / "images", table, folder / "records", size=32)


_TINY = {"backbone": "tiny"}
_UNAUGMENTED = _TINY | {"flip": False, "rotation": 0, "shift": 0, "zoom": 0}
COHORTS: dict[str, tuple[Prepare, dict[str, Any]]] = {
    "features": (partial(_odd_vectors, 3000, 300, 0), {}),
    "features-rare": (partial(_odd_vectors, 100_000, 100, 0), {}),
    "features-40": (partial(_odd_vectors, 2000, 40, 0), {}),
    "features-memorised": (partial(_odd_vectors, 2000, 200, 240), {}),
    "features-one-label": (partial(_odd_vectors, 3000, 90, 0, one_label=True), {}),
    "images": (partial(_odd_images, 3000, 300, False), _TINY),
    "images-rare": (partial(_odd_images, 50_000, 50, False), _TINY),
    "images-40": (partial(_odd_images, 1500, 40, False), _TINY),
    "images-memorised": (partial(_odd_images, 2000, 200, True), _UNAUGMENTED),
    "images-one-label": (partial(_odd_images, 3000, 90, False, one_label=True), _TINY),
}


def _train(prepare: Prepare, settings: dict[str, Any], out: Path, seed: int) -> tuple[float, float, bool]:
    """Return the held-out AUC after phases 1 and 3, and whether a later phase was kept."""
    folder = out / str(seed)
    with brief():
        if not (folder / "records").exists():
            prepare(folder, seed)
        run = api.train(folder / "records", folder / "run", fold=0, seed=seed, **settings)
    summaries = [run.summary(0, phase) or {} for phase in run.phases]
    return summaries[0]["auc"], summaries[-1]["auc"], any(one["chosen_epoch"] for one in summaries[1:])


def _measure(
    cohorts: dict[str, tuple[Prepare, dict[str, Any]]], out: Path, seeds: range, processes: int
) -> None:
    with ProcessPoolExecutor(processes, get_context("spawn")) as pool:
        started = {
            name: [pool.submit(_train, *cohort, out / name, seed) for seed in seeds]
            for name, cohort in cohorts.items()
        }
        lines = []
        for name, futures in started.items():
            first, last, kept = np.transpose([one.result() for one in futures])
            aucs = [f"{value:.3f}" for value in (first.mean(), last.mean(), last.min())]
            changes = [f"{value:+.4f}" for value in ((last - first).mean(), (last - first).min())]
            lines.append([name, len(seeds), *aucs, *changes, int(kept.sum())])
    show_table(_HEADER, lines)


def harm(
    out: Out,
    table: Annotated[Path, Option(help="HAM10000's table.")],
    features: Annotated[Path | None, Option(help="An .npz of its images' features.")] = None,
    images: Annotated[Path | None, Option(help="Or its images.")] = None,
    size: int = 96,
    melanomas: Annotated[list[int] | None, Option(help="To train on. By default 30, 100 and 400.")] = None,
    draws: int = 5,
    first_seed: int = 0,
    settings: Settings = None,
    processes: Processes = 2,
) -> None:
    """Train on real lesions under random patient ids, where context cannot help."""
    if bool(features) == bool(images):
        raise api.InputError("Give either --features or --images.")
    given = parse_settings(settings or [])
    cohorts: dict[str, tuple[Prepare, dict[str, Any]]] = {
        f"{count} melanomas": (partial(_real_lesions, table, features, images, size, count), given)
        for count in melanomas or (30, 100, 400)
    }
    _measure(cohorts, out, range(first_seed, first_seed + draws), processes)


def context(
    out: Out,
    cohort: Annotated[list[str] | None, Option(help=f"Only these: {', '.join(COHORTS)}.")] = None,
    draws: int = 3,
    first_seed: int = 0,
    settings: Settings = None,
    processes: Processes = 2,
) -> None:
    """Train on generated cohorts in which only the siblings reveal a melanoma."""
    if unknown := set(cohort or ()) - set(COHORTS):
        raise api.InputError(f"There is no cohort {min(unknown)}.")
    given = parse_settings(settings or [])
    cohorts = {name: (COHORTS[name][0], COHORTS[name][1] | given) for name in cohort or COHORTS}
    _measure(cohorts, out, range(first_seed, first_seed + draws), processes)


if __name__ == "__main__":
    run_command(harm, context)
