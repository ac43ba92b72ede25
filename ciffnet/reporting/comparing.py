"""`compare`: any number of models on the same images."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ciffnet.evaluation.comparison import WHY_NO_INTERVAL, Comparison
from ciffnet.evaluation.metrics import defined
from ciffnet.reporting import plots, tables
from ciffnet.reporting.report import write_page
from ciffnet.runs.members import read_members
from ciffnet_support.outputs import guard_outputs
from ciffnet_support.paths import PathLike, as_paths
from tfrecords_tools.labels import Positive


def compare(
    run: PathLike | Sequence[PathLike] = (),
    *,
    predictions: PathLike | Sequence[PathLike] = (),
    table: PathLike | Sequence[PathLike] = (),
    report: PathLike | None = None,
    positive: Positive | None = None,
    columns: Mapping[str, str] | None = None,
    diagnoses: Mapping[str, str] | None = None,
    allow_missing: bool = False,
) -> dict[str, Any]:
    """Return what `ciffnet compare --json` prints. The arguments are its flags."""
    runs, files, labels = as_paths(run), as_paths(predictions), as_paths(table)
    guard_outputs(files={"--report": report}, inputs=[*runs, *files, *labels])
    members = read_members(runs, files, labels, positive, columns, diagnoses, allow_missing)
    rows, names, notes = members.rows.assign(fold=members.shared_folds), list(members.scores), members.notes
    compared = Comparison(rows, dict(members.scores.items()))
    models = [{"name": name, **compared.figures(name), **compared.gain(name, names[0])} for name in names]
    if members.folds_differ:
        notes.append("The models' folds differ, so gains count only pairs that share a fold in all of them.")
    if not models[0]["gain_ci"]:
        notes.append(f"No intervals for the gains: {WHY_NO_INTERVAL}.")
    ranks = members.scores.groupby(rows["fold"]).rank() - 0.5
    correlation = ranks.div(rows.groupby("fold")["label"].transform("size"), axis=0).corr().to_numpy()
    result = {
        "images": len(rows),
        "patients": rows["patient_id"].nunique(),
        "positives": int(rows["label"].sum()),
        "models": models,
        "rank_correlation": [list(map(defined, row)) for row in np.atleast_2d(correlation)],
        "notes": notes,
    }
    if report:
        write_page(
            "comparison.html.j2",
            Path(report),
            result=result,
            thumbnails={},
            heat={},
            tables=tables.comparison_tables(result),
            figures=[plots.forest(models)],
            synthetic=rows["image_name"].str.startswith("SYNTHETIC").all(),
        )
    return result
