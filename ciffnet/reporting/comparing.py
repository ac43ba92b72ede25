"""`compare`: any number of models on the same images."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from ciffnet.evaluation.comparison import SIDE_BY_SIDE, WHY_NO_INTERVAL, Comparison
from ciffnet.evaluation.metrics import defined
from ciffnet.evaluation.seeds import spread_of_aucs
from ciffnet.reporting.pages import page_output
from ciffnet.reporting.report import write_comparison
from ciffnet.runs import folder, sweeps
from ciffnet.runs.members import Members, read_members
from ciffnet.runs.named_files import Files, paths_of
from tfrecords_tools._support.errors import counted
from tfrecords_tools._support.files import PathLike, as_paths
from tfrecords_tools._support.messages import warn
from tfrecords_tools._support.outputs import guard_outputs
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
    guard_outputs(files={"--report": page_output(report)}, inputs=[*runs, *files, *label_tables])
    runs = _with_scores(runs)
    members = read_members(runs, predictions, label_tables, positive, columns, diagnoses, allow_missing)
    rows = members.rows.assign(fold=members.shared_folds)
    names = list(members.scores)
    compared = Comparison(rows, dict(members.scores.items()))
    settings = dict(zip(names, sweeps.differences(members.runs) if runs else [], strict=False))
    models = [
        {
            "name": name,
            **compared.figures(name, SIDE_BY_SIDE),
            **compared.gain(name, names[0]),
            "settings": settings.get(name, {}),
        }
        for name in names
    ]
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
        "recipes": _recipes(members, rows, models),
        "rank_correlation": _rank_correlation(members.scores, rows["fold"]),
        "notes": notes,
    }
    if report:
        write_comparison(result, rows, Path(report))
    return result


def _with_scores(paths: Sequence[Path]) -> list[Path]:
    """A pattern such as runs/* also finds notes, pages and runs that have only just begun."""
    found = []
    for path in paths:
        if path.exists() and not (path / folder.DESCRIPTION).exists():
            warn(f"{path} is left out, since it is not a run. A file of scores needs --predictions.")
        elif not folder.Run(path).has_scores():
            warn(f"{path} is left out, since it has no scores yet.")
        else:
            found.append(path)
    return found


def _recipes(members: Members, rows: pd.DataFrame, models: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """The `models` again, with the runs that differ in seed alone as one."""
    names, runs = list(members.scores), members.runs
    groups = sweeps.by_recipe(runs) + [[place] for place in range(len(runs), len(names))]
    scores, seeds, described = {}, {}, {}
    for group in groups:
        places = sorted(group, key=lambda place: runs[place].config.seed) if len(group) > 1 else group
        own = [names[place] for place in places]
        name = own[0] if len(own) == 1 else f"{own[0]} and {counted(len(own) - 1, 'more seed')}"
        scores[name] = members.scores[own].to_numpy().T
        seeds[name] = [runs[place].config.seed for place in places if place < len(runs)]
        described[name] = {
            "models": own,
            "settings": {key: value for key, value in models[places[0]]["settings"].items() if key != "seed"},
            "seeds": {"values": seeds[name], **spread_of_aucs(rows["label"], scores[name])},
        }
    compared, first = Comparison(rows, scores), next(iter(scores))
    return [
        {
            "name": name,
            **compared.figures(name, SIDE_BY_SIDE),
            **compared.gain(name, first, pair_seeds=seeds[name] == seeds[first]),
            **described[name],
        }
        for name in scores
    ]


def _rank_correlation(scores: pd.DataFrame, fold: pd.Series) -> list[list[float | None]]:
    """Between each pair of models. A rank is a share of its fold, so that all folds have one scale."""
    ranks = scores.groupby(fold).rank() - 0.5
    shares = ranks.div(fold.groupby(fold).transform("size"), axis=0)
    return [list(map(defined, row)) for row in shares.corr().to_numpy()]
