"""The baselines on CIFF-Net's own patient folds and training data.

Classes are balanced by weights, and C is chosen by AUC on splits of the training patients. Scores are divided
by their spread in training and mapped to 0-1, so that folds can be pooled.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd

from ciffnet.baselines.features import Images, describer
from ciffnet.baselines.regions import draw_regions
from ciffnet.baselines.selection import METHODS, Fitting, Result, Trial, of_method, run_trials
from ciffnet.config import Config
from ciffnet.data.splits import all_rows, make_split
from ciffnet.runs.folder import Run, out_of_fold
from ciffnet.runs.record_sets import labelled_records
from ciffnet.runs.folder import own_records
from tfrecords_tools import pixels
from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools._support.files import PathLike, as_paths, write_json, write_text
from tfrecords_tools._support.messages import logger
from tfrecords_tools._support.outputs import ResultsFolder
from tfrecords_tools.delimited import to_csv
from tfrecords_tools.records import Records


def baselines(
    run: PathLike | None = None,
    *,
    records: PathLike | None = None,
    out: PathLike | None = None,
    extra: PathLike | Sequence[PathLike] | None = None,
    backbone: str | None = None,
    depths: int = 1,
    seed: int = 0,
) -> dict[str, pd.DataFrame]:
    """Write and return each method's out-of-fold predictions. The arguments are the command's flags."""
    extras = as_paths(extra or ())
    if run and not out:
        opened = Run(run)
        main, more = own_records(opened, records, extras)
        config = opened.config
        folder = opened.baselines
    elif records and out and not run:
        main, more = labelled_records(Records(records), extras)
        config = Config()
        folder = Path(out)
    else:
        raise InputError(
            "Give --run, which then holds the results, or --records with --out, or --ph2 with --out."
        )
    if not main.manifest.size:
        held = "features" if main.manifest.features else "no images"
        raise InputError(
            f"{main.path} holds {held}, and the baselines look at regions of images. Give them --records "
            "that were prepared with --images, and an --out."
        )
    if seed < 0 or folder.is_file():
        raise InputError("--seed must be 0 or more, and --out a folder.")
    features = describer(backbone, seed, depths)
    suffix = f"+{features.name}" if backbone else ""
    regions_file = f"regions{suffix}.png"
    score_files = {method: f"{method}{suffix}.csv" for method in METHODS}
    written = ResultsFolder(folder, f"choices{suffix}.json", [regions_file, *score_files.values()])
    if out:
        written.guard()

    rows = all_rows(main, more)
    images = _images([main, *more], rows, features.size)
    trials = _trials(main, more, config, rows["group"].to_numpy())
    bags = features.bags(images.read, len(rows))
    outcomes = run_trials(trials, bags, images.labels, Fitting(features.components, by_auc=True, seed=seed))
    results = list(zip(trials, outcomes, strict=True))

    predictions, choices = {}, {}
    for method in METHODS:
        by_fold = of_method(results, method)
        predictions[method + suffix] = _predictions(rows, by_fold)
        choices[method] = [
            {"C": outcome.C, "collapsed": outcome.collapsed, "training_images": len(trial.train)}
            for trial, outcome in by_fold
        ]
        if collapsed := [fold for fold, (_, outcome) in enumerate(by_fold) if outcome.collapsed]:
            logger.info(
                f"{method} collapsed to w = 0 in fold {listing(collapsed)}: it uses the best plane it met."
            )
    description = {"seed": seed, "features": features.name, "folds": choices}
    if not out:  # A run's own baselines have no digests, so that no --out can ever replace them.
        write_json(folder / written.description, description)
    with written.writing(description) if out else nullcontext(folder) as place:
        for method, name in score_files.items():
            write_text(place / name, to_csv(predictions[method + suffix]))
        draw_regions(results, images, features, place / regions_file)
    logger.info(f"Predictions, the chosen C and regions{suffix}.png are in {folder}.")
    return predictions


def _images(record_sets: Sequence[Records], rows: pd.DataFrame, size: int) -> Images:
    """The images of `rows`, which are those of all the record sets, one set after another."""
    record_set = rows["record_set"]
    row_in_set = record_set.groupby(record_set).cumcount()

    def read(row: int) -> np.ndarray:
        jpeg = record_sets[record_set[row]].jpeg(row_in_set[row])
        return np.asarray(pixels.square(jpeg, size, "squash"), np.float32) / 255

    return Images(rows["image_name"].tolist(), rows["target"].to_numpy(), read)


def _trials(main: Records, more: list[Records], config: Config, group: np.ndarray) -> list[Trial]:
    """Each method on each fold. It learns from every image that a network of that fold would see."""
    trials = []
    for fold in range(main.manifest.folds):
        split = make_split(main, more, fold, config)
        for remark in split.remarks:
            if "--extra" in remark:  # The others concern only networks.
                logger.info(f"Fold {fold}: {remark}")
        seen = np.concatenate([split.single_images, split.train, split.validation])
        train = np.setdiff1d(seen, split.held_out)
        trials += [Trial(method, train, split.held_out, group) for method in METHODS]
    return trials


def _predictions(rows: pd.DataFrame, by_fold: Sequence[Result]) -> pd.DataFrame:
    """One method's scores in a run's format."""
    frames = []
    for trial, outcome in by_fold:
        # Scores go into 0-1, with the boundary at 0.5. Unlike a sigmoid, this keeps far ones apart.
        scores = 0.5 + np.arctan(outcome.scores) / np.pi
        frames.append(out_of_fold(rows.iloc[trial.test], target=scores))
    return pd.concat(frames, ignore_index=True)
