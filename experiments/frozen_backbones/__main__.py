"""`python -m experiments.frozen_backbones`."""

from pathlib import Path
from typing import Annotated

import numpy as np
from sklearn.preprocessing import StandardScaler
from typer import Option

from ciffnet.evaluation.comparison import Comparison
from ciffnet.evaluation.digits import signed
from ciffnet.evaluation.metrics import shown
from ciffnet.training.probe import fit_probe
from ciffnet.runs.folder import out_of_fold
from experiments.frozen_backbones.candidates import CANDIDATES, vectors_of
from experiments.frozen_backbones.selection import Task
from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools._support.program import run_command
from tfrecords_tools._support.terminal import say, show_table
from tfrecords_tools.records import Records


def _probe_scores(vectors: np.ndarray, records: Records, held_out: np.ndarray) -> np.ndarray:
    """The held-out rows' logits, from the probe that a run would fit to the others."""
    train, vectors = records.rows[~held_out], vectors[: len(records)]
    scaled = StandardScaler().fit(vectors[~held_out]).transform(vectors)
    labels = train["target"].to_numpy()
    kernel, bias = fit_probe(scaled[None, ~held_out], labels, np.ones(len(train)), train["group"].to_numpy())
    return np.asarray(scaled[held_out] @ kernel + bias)


def _nested(task: Task, vectors: dict[str, np.ndarray], records: Records) -> None:
    """Each fold is scored by what was chosen without it, and by the first candidate alone."""
    first = next(iter(vectors))
    scores = {name: np.zeros(len(records)) for name in (first, "The choice")}
    for fold in np.unique(task.folds):
        held_out = task.folds == fold
        chosen = task.choose(np.flatnonzero(~held_out))
        say(f"Without fold {fold}, the choice is {listing(chosen)}.")
        for found, names in zip(scores.values(), ([first], chosen), strict=True):
            found[held_out] = _probe_scores(np.hstack([vectors[name] for name in names]), records, held_out)
    compared = Comparison(out_of_fold(records.rows, target=scores[first]), scores)
    for name in scores:
        figures = compared.figures(name)
        auc, (low, high) = figures["auc_within_folds"], figures["auc_within_folds_ci"]
        say(f"{name}: AUC within folds {auc:.3f} ({low:.3f} to {high:.3f}).")
    gain = compared.gain("The choice", first)
    say(f"The choice gains {signed(gain['gain'], gain['gain_ci'])}.")


def frozen_backbones(
    records: Annotated[Path, Option(help="Labelled records to train on.")],
    other: Annotated[list[Path], Option(help="Labelled records of other patients or clinics.")],
    out: Annotated[Path, Option(help="A folder for the vectors.")],
    candidate: Annotated[list[str] | None, Option(help=f"Only these: {', '.join(CANDIDATES)}.")] = None,
) -> None:
    """Choose by cross-validation and by the other records, and estimate the AUC by nesting that choice."""
    if unknown := set(candidate or ()) - set(CANDIDATES):
        raise InputError(f"There is no candidate {listing(unknown)}.")
    sets = [Records(path) for path in (records, *other)]
    main, ends = np.arange(len(sets[0])), np.cumsum(list(map(len, sets)))
    vectors = {name: vectors_of(name, sets, out) for name in candidate or CANDIDATES}
    grams = {}
    for name, own in vectors.items():
        scaled = StandardScaler().fit(own[main]).transform(own)
        grams[name] = (scaled @ scaled[main].T).astype(float)
    labels = np.concatenate([one.rows["target"] for one in sets])
    others = np.split(np.arange(ends[-1]), ends[:-1])[1:]
    task = Task(grams, labels, sets[0].rows["fold"].to_numpy(), others)
    chosen = task.choose(main)
    tried = [[name] for name in vectors] + [chosen[:count] for count in range(2, len(chosen) + 1)]
    lines = [[" + ".join(names), *map(shown, task.aucs(names, main))] for names in tried]
    show_table(["", "cross-validated", *(f"on {path.name}" for path in other)], lines, "AUC, by ridge")
    say(f"With all folds, the choice is {listing(chosen)}.")
    _nested(task, vectors, sets[0])


if __name__ == "__main__":
    run_command(frozen_backbones)
