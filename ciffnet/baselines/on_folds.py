"""The baselines on CIFF-Net's own patient folds and training data."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from ciffnet.baselines.features import describer
from ciffnet.baselines.regions import draw_regions
from ciffnet.baselines.selection import METHODS, Trial, run_trials
from ciffnet.config import Config
from ciffnet.data.splits import all_rows, make_split
from ciffnet.runs.folder import Run, out_of_fold
from ciffnet.runs.request import labelled_records, own_records
from ciffnet_support.atomic import write_json, write_text
from ciffnet_support.errors import InputError, listing
from ciffnet_support.outputs import guard_outputs
from ciffnet_support.paths import PathLike, as_paths
from ciffnet_support.terminal import note
from tfrecords_tools import pixels
from tfrecords_tools.delimited import to_csv
from tfrecords_tools.folds import split_groups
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
        (main, more), config, folder = own_records(opened, records, extras), opened.config, opened.baselines
    elif records and out and not run:
        (main, more), config, folder = labelled_records(Records(records), extras), Config(), Path(out)
    else:
        raise InputError(
            "Give --run, which then holds the results, or --records with --out, or --ph2 with --out."
        )
    if seed < 0 or folder.is_file():
        raise InputError("--seed must be 0 or more, and --out a folder.")
    features = describer(backbone, seed, depths)
    suffix = f"+{features.name}" if backbone else ""
    if out:
        names = [f"choices{suffix}.json", f"regions{suffix}.png", *(f"{one}{suffix}.csv" for one in METHODS)]
        guard_outputs(files={f"--out's {name}": folder / name for name in names}, inputs=[records, *extras])
    rows = all_rows(main, more)
    labels, group, trials = rows["target"].to_numpy(), split_groups(rows), []
    for fold in range(main.manifest.folds):
        split = make_split(main, more, fold, config)
        for remark in split.remarks[len(split.remarks) - len(more) :]:
            note(f"Fold {fold}: {remark}")
        train = np.setdiff1d(
            np.concatenate([split.single_images, split.train, split.validation]), split.held_out
        )
        trials += [Trial(method, train, split.held_out, group) for method in METHODS]

    places = rows.groupby("source").cumcount()

    def image(row: int) -> np.ndarray:
        jpeg = [main, *more][rows["record_set"][row]].jpeg(places[row])
        return np.asarray(pixels.square(jpeg, features.size, "squash"), np.float32) / 255

    outcomes = run_trials(trials, features.bags(image, len(rows)), labels, features.components, True, seed)
    results = list(zip(trials, outcomes, strict=True))
    predictions, choices = {}, {}
    for method in METHODS:
        own = [(trial, outcome) for trial, outcome in results if trial.method == method]
        # Scores go into 0-1, with the boundary at 0.5. Unlike a sigmoid, this keeps far ones apart.
        frames = [out_of_fold(rows.iloc[t.test], target=0.5 + np.arctan(o.scores) / np.pi) for t, o in own]
        predictions[method + suffix] = pd.concat(frames, ignore_index=True)
        write_text(folder / f"{method}{suffix}.csv", to_csv(predictions[method + suffix]))
        choices[method] = [
            {"C": o.C, "collapsed": o.collapsed, "training_images": len(t.train)} for t, o in own
        ]
        if collapsed := [fold for fold, (_, outcome) in enumerate(own) if outcome.collapsed]:
            note(f"{method} collapsed to w = 0 in fold {listing(collapsed)}: it uses the best plane it met.")
    write_json(folder / f"choices{suffix}.json", {"seed": seed, "features": features.name, "folds": choices})
    draw_regions(
        results, image, rows["image_name"].tolist(), labels, features, folder / f"regions{suffix}.png"
    )
    note(f"Predictions, the chosen C and regions{suffix}.png are in {folder}.")
    return predictions
