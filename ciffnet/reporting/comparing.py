"""`compare`: any number of models on the same images."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from ciffnet.evaluation.comparison import WHY_NO_INTERVAL, Comparison
from ciffnet.evaluation.metrics import defined
from ciffnet.reporting.report import write_comparison
from ciffnet.runs.members import read_members
from ciffnet.runs.named_files import Files, paths_of
from ciffnet_support.outputs import guard_outputs
from ciffnet_support.paths import PathLike, as_paths
from tfrecords_tools.labels import Positive


def compare(
    run: PathLike | Sequence[PathLike] = (),
    *,
    predictions: Files = (),
    table: PathLike | Sequence[PathLike] = (),
    report: PathLike | None = None,
    positive: Positive | None = None,
    columns: Mapping[str, str] | None = None,
    diagnoses: Mapping[str, str] | None = None,
    allow_missing: bool = False,
) -> dict[str, Any]:
    """Return what `ciffnet compare --json` prints. The arguments are its flags."""
    runs, files, label_tables = as_paths(run), paths_of(predictions), as_paths(table)
    guard_outputs(files={"--report": report}, inputs=[*runs, *files, *label_tables])
    members = read_members(runs, predictions, label_tables, positive, columns, diagnoses, allow_missing)
    rows = members.rows.assign(fold=members.shared_folds)
    names = list(members.scores)
    compared = Comparison(rows, dict(members.scores.items()))
    models = [{"name": name, **compared.figures(name), **compared.gain(name, names[0])} for name in names]
    notes = [f"Warning: {doubt}" for doubt in members.doubts()] + members.notes
    if members.folds_differ:
        notes.append("The models' folds differ, so gains count only pairs that share a fold in all of them.")
    if not models[0]["gain_ci"]:
        notes.append(f"No intervals for the gains: {WHY_NO_INTERVAL}.")
    result = {
        "images": len(rows),
        "patients": rows["patient_id"].nunique(),
        "positives": int(rows["label"].sum()),
        "models": models,
        "rank_correlation": _rank_correlation(members.scores, rows["fold"]),
        "notes": notes,
    }
    if report:
        write_comparison(result, rows, Path(report))
    return result


def _rank_correlation(scores: pd.DataFrame, fold: pd.Series) -> list[list[float | None]]:
    """Between each pair of models. A rank is a share of its fold, so that all folds have one scale."""
    ranks = scores.groupby(fold).rank() - 0.5
    shares = ranks.div(fold.groupby(fold).transform("size"), axis=0)
    return [list(map(defined, row)) for row in shares.corr().to_numpy()]
