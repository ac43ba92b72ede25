"""`evaluate --out`: writes a paper's tables and figures, and the provenance needed to repeat them."""

import platform
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ciffnet import __version__
from ciffnet.evaluation.results import Evaluation, Options
from ciffnet.reporting import latex, paper_tables
from ciffnet.runs.folder import Run
from ciffnet.runs.record_sets import RecordsInfo
from ciffnet.runs.results import has_control
from tfrecords_tools._support.errors import listing
from tfrecords_tools._support.files import atomic_write, write_text
from tfrecords_tools._support.messages import warn
from tfrecords_tools._support.outputs import ResultsFolder
from tfrecords_tools.labels import UNLABELLED
from tfrecords_tools.tables.files import TableSource
from tfrecords_tools.tables.output import to_csv

_PROVENANCE = "provenance.json"
_PROVENANCE_VERSION = 1
_LIBRARIES = ("numpy", "scipy", "pandas", "scikit-learn", "matplotlib")
_TABLES = {
    "cohort": paper_tables.cohort,
    "flow": paper_tables.study_flow,
    "performance": paper_tables.performance,
    "subgroups": paper_tables.by_subgroup,
}
_FIGURES = ("roc", "calibration", "decision")
# By each format of a figure, the metadata that leaves the date out, so that a repeat gives the same file.
_FIGURE_FORMATS = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}
_NAMES = (
    *(f"{name}.{ending}" for name in _TABLES for ending in ("csv", "tex")),
    *(f"{name}.{ending}" for name in _FIGURES for ending in _FIGURE_FORMATS),
)
_SIZE_IN_INCHES = 85 / 25.4, 75 / 25.4
# Journals refuse Type 3 fonts, and ask for text that can be edited. The salt keeps an SVG's ids the same.
_STYLE: Any = {
    "font.size": 8,
    "lines.linewidth": 1,
    "lines.markersize": 3,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "ciffnet",
}


def paper_folder(out: Path) -> ResultsFolder:
    """The folder of `evaluate --out`, with the names of all the files that may be written there."""
    return ResultsFolder(out, _PROVENANCE, _NAMES)


def write_paper(evaluation: Evaluation, options: Options, inputs: Sequence[TableSource], out: Path) -> None:
    """Write the folder. `inputs` are the files of scores and the tables that the command itself read."""
    tables = {name: make(evaluation) for name, make in _TABLES.items()}
    with paper_folder(out).writing(_provenance(evaluation, options, inputs)) as scratch:
        for name, table in tables.items():
            write_text(scratch / f"{name}.csv", to_csv(table.frame))
            write_text(scratch / f"{name}.tex", latex.document(table.printed, name))
        drawn = _write_figures(evaluation, scratch)
    if lacking := [name for name in _FIGURES if name not in drawn]:
        warn(
            f"{out} has no figure for {listing(lacking)}. Figures need both classes, and all but "
            "the ROC curve need scores from 0 to 1."
        )


def _write_figures(evaluation: Evaluation, out: Path) -> list[str]:
    """Write the figures that the data allow, at a journal's column width, and return their names."""
    import matplotlib  # It is slow to import, and `evaluate` often needs no plot.

    from ciffnet.reporting import plots

    result = evaluation.result
    if result["auc"] is None:
        return []
    with matplotlib.rc_context(_STYLE):
        roc, _ = plots.ranking_curves(evaluation.rows["label"], evaluation.scores, result["controls"])
        drawn = {"roc": roc}
        if risks := result["risk"]:
            drawn["calibration"] = plots.calibration_of_risks(risks)
            drawn["decision"] = plots.decision_curve(risks)
        for name, plot in drawn.items():
            plot.figure.set_size_inches(_SIZE_IN_INCHES)
            for ending, metadata in _FIGURE_FORMATS.items():
                with atomic_write(out / f"{name}.{ending}") as draft:
                    plot.figure.savefig(draft, format=ending, metadata=metadata)
    return list(drawn)


def _provenance(evaluation: Evaluation, options: Options, inputs: Sequence[TableSource]) -> dict[str, Any]:
    """Versions, settings, seeds and checksums. It is for publication, and names no image or patient."""
    result, runs, external = evaluation.result, evaluation.runs, evaluation.external
    data: dict[str, Any] = {"files": [{"name": one.file_name, "sha256": one.sha256()} for one in inputs]}
    if runs:
        described = runs[0].description
        data["records"] = _records(described.records)
        data["extra"] = list(map(_records, described.extras))
        data["before_fine_tuning"] = list(map(_records, described.ancestors))
    if external:
        data["test"] = _records(RecordsInfo.of(external.records, runs[0].path))
    seeds = result.get("seeds", {"values": [], "runs": [], "operating_points": []})
    by_seed = {run.config.seed: run for run in runs}
    return {
        "format_version": _PROVENANCE_VERSION,
        "written": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {
            "ciffnet": __version__,
            "python": platform.python_version(),
            **{name: version(name) for name in _LIBRARIES},
        },
        "evaluation": {
            "phase": result.get("phase"),
            "score_column": result.get("score_column"),
            "by": list(evaluation.by_columns),
            **options._asdict(),
            "thresholds": (result["at_sensitivity"] or {}).get("thresholds"),
            "verdict": result.get("verdict", {}).get("answer"),
        },
        "data": data,
        "seeds": seeds["values"],
        "runs": [
            {"name": name, "operating_point": point, **_run(by_seed[seed], evaluation.chosen)}
            for seed, name, point in zip(
                seeds["values"], seeds["runs"], seeds["operating_points"], strict=True
            )
        ],
    }


def _records(note: RecordsInfo) -> dict[str, Any]:
    return {"name": Path(note.places[-1]).name, **note.model_dump(exclude={"places", "flow"})}


def _run(run: Run, chosen: Mapping[int, int]) -> dict[str, Any]:
    described = run.description
    return {
        "ciffnet_version": described.ciffnet_version,
        "format_version": described.format_version,
        "seed": run.config.seed,
        "settings": run.config.model_dump(mode="json", exclude={"cache_dir"}),
        "changes": [change for change in described.changes if change["setting"] != "cache_dir"],
        "init_from": described.init_from and Path(described.init_from).name,
        "fine_tunes": described.fine_tunes and Path(described.fine_tunes).name,
        "splits": {fold: _split(run, fold) for fold in chosen},
        "phases": _phases(run, chosen),
        "control": _phases(Run(run.control), chosen) if has_control(run, chosen) else None,
    }


def _split(run: Run, fold: int) -> dict[str, dict[str, int]]:
    """The labelled images of the parts that trained a fold's model, chose its epoch and were held out."""
    images = run.images[run.images["target"] != UNLABELLED]
    sizes = images.groupby(images["patient_id"].map(run.uses_of_patients(fold))).agg(
        images=("target", "size"), patients=("patient_id", "nunique"), positives=("target", "sum")
    )
    return sizes.to_dict("index")


def _phases(run: Run, chosen: Mapping[int, int]) -> list[dict[str, Any]]:
    """Each summary has its phase's engine, versions, devices, precision, epochs and weights' digest."""
    return [
        {"fold": fold, "phase": phase, **(run.summary(fold, phase) or {})}
        for fold, last in chosen.items()
        for phase in run.phases[:last]
    ]
