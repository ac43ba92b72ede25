"""The baselines on CIFF-Net's own patient folds and training data.

Classes are balanced by weights, and C is chosen by AUC on splits of the training patients. Scores are divided
by their spread in training and mapped to 0-1, so that folds can be pooled.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from ciffnet.baselines.cross_validation import METHODS, Fold, FoldResult, cross_validate, plot_regions
from ciffnet.baselines.features import LabelledImages, make_extractor
from ciffnet.config import Config
from ciffnet.data.splits import all_rows, make_split
from ciffnet.runs.folder import Run, out_of_fold, own_records
from ciffnet.runs.record_sets import labelled_records
from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools._support.files import PathLike, as_paths, write_json, write_text
from tfrecords_tools._support.messages import logger
from tfrecords_tools._support.outputs import ResultsFolder
from tfrecords_tools.images import pixels
from tfrecords_tools.records import Records
from tfrecords_tools.tables.output import to_csv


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
    """Fit DC-SMIL, MIL-RL, mi-SVM and two SVMs on the patient folds of a run or of records.

    It writes a CSV file of predictions for each method, the chosen values of C in `choices.json`, and the
    regions behind the highest scores in `regions.png`.

    Args:
        run: A run, whose folds and training images are used. The results go into its `baselines` folder,
            and join its report.
        records: Labelled records with images, whose folds are used. With `run`, where its records now are.
        out: The folder to write. It is needed without `run`, and refused with it.
        extra: More records to train on. With `run`, the default is the run's own.
        backbone: A pretrained backbone, whose frozen feature map takes the place of colour statistics.
        depths: The number of the backbone's feature maps to join.
        seed: The seed of the splits on which C is chosen.

    Returns:
        A frame of out-of-fold predictions for each method, with the score in `target`. With a backbone,
        each key ends in "+" and the backbone's name.

    Examples:
        >>> from ciffnet import api
        >>> predictions = api.baselines(records="records/train", out="baselines")
        >>> list(predictions)
        ['DC-SMIL', 'MIL-RL', 'SVM', 'SVM-RBF', 'mi-SVM']
    """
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
    extractor = make_extractor(backbone, seed, depths)
    suffix = f"+{extractor.name}" if backbone else ""
    regions_file = f"regions{suffix}.png"
    score_files = {method: f"{method}{suffix}.csv" for method in METHODS}
    output = ResultsFolder(folder, f"choices{suffix}.json", [regions_file, *score_files.values()])
    if out:
        output.guard()

    rows = all_rows(main, more)
    images = _images([main, *more], rows, extractor.size)
    folds = _folds(main, more, config, rows["group"].to_numpy())
    bags = extractor.bags(images.read, len(rows))
    results = cross_validate(
        METHODS, folds, bags, images.labels, components=extractor.components, weighted=True, seed=seed
    )
    for method, by_fold in results.items():
        if collapsed := [number for number, result in enumerate(by_fold) if result.collapsed]:
            logger.info(
                f"{method} collapsed to w = 0 in fold {listing(collapsed)}, and uses the best other "
                "hyperplane that it found."
            )
    predictions = {method + suffix: _predictions(rows, by_fold) for method, by_fold in results.items()}
    choices = {method: [_choice(result) for result in by_fold] for method, by_fold in results.items()}
    description = {"seed": seed, "features": extractor.name, "folds": choices}

    def write_files(destination: Path) -> None:
        for method, name in score_files.items():
            write_text(destination / name, to_csv(predictions[method + suffix]))
        plot_regions(results, images, extractor, destination / regions_file)

    if out:
        with output.writing(description) as scratch:
            write_files(scratch)
    else:
        # `--out` replaces only files whose checksums were recorded. A run's own get none, so are safe.
        write_json(folder / output.description, description)
        write_files(folder)
    logger.info(f"Predictions, the chosen C and {regions_file} are in {folder}.")
    return predictions


def _images(record_sets: Sequence[Records], rows: pd.DataFrame, size: int) -> LabelledImages:
    """The images of `rows`, which are those of all the record sets, one set after another."""
    record_set = rows["record_set"]
    row_in_set = record_set.groupby(record_set).cumcount()

    def read(row: int) -> np.ndarray:
        jpeg = record_sets[record_set[row]].jpeg(row_in_set[row])
        return np.asarray(pixels.square(jpeg, size, "squash"), np.float32) / 255

    return LabelledImages(rows["image_name"].tolist(), rows["target"].to_numpy(), read)


def _folds(main: Records, more: list[Records], config: Config, group: np.ndarray) -> list[Fold]:
    """The records' folds. Each trains on every image that a network would train or validate on."""
    folds = []
    for number in range(main.manifest.folds):
        split = make_split(main, more, number, config.updated({"monitor": "train"}))
        for message in split.messages:
            logger.info(f"Fold {number}: {message}")
        folds.append(Fold(split.single_images, split.held_out, group))
    return folds


def _predictions(rows: pd.DataFrame, by_fold: Sequence[FoldResult]) -> pd.DataFrame:
    """One method's scores in a run's format."""
    frames = []
    for result in by_fold:
        # Scores go into 0-1, with the boundary at 0.5. Unlike a sigmoid, this keeps large ones apart.
        scores = 0.5 + np.arctan(result.scores) / np.pi
        frames.append(out_of_fold(rows.iloc[result.fold.test], target=scores))
    return pd.concat(frames, ignore_index=True)


def _choice(result: FoldResult) -> dict[str, object]:
    """One fold's entry in `choices.json`."""
    return {"C": result.C, "collapsed": result.collapsed, "training_images": len(result.fold.train)}
