"""What it would take to repeat an evaluation: versions, settings, seeds, devices and checksums."""

import platform
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ciffnet import __version__
from ciffnet.reporting.measuring import Evaluation, Options
from ciffnet.runs.folder import Run
from ciffnet.runs.record_sets import RecordsNote
from ciffnet.runs.results import has_control
from tfrecords_tools._support.files import file_sha256

FORMAT_VERSION = 1
_LIBRARIES = ("numpy", "scipy", "pandas", "scikit-learn", "matplotlib")


def describe(evaluation: Evaluation, options: Options, inputs: Sequence[Path]) -> dict[str, Any]:
    """It is meant for publication, so it names no image or patient, and no path to the data."""
    result, runs, external = evaluation.result, evaluation.runs, evaluation.external
    data: dict[str, Any] = {"files": [{"name": path.name, "sha256": file_sha256(path)} for path in inputs]}
    if runs:
        described = runs[0].description
        data["records"] = _records(described.records)
        data["extra"] = list(map(_records, described.extras))
        data["before_fine_tuning"] = list(map(_records, described.ancestors))
    if external:
        data["test"] = _records(RecordsNote.of(external.records, runs[0].path))
    seeds = result.get("seeds", {"values": [], "runs": [], "operating_points": []})
    by_seed = {run.config.seed: run for run in runs}
    return {
        "format_version": FORMAT_VERSION,
        "written": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {
            "ciffnet": __version__,
            "python": platform.python_version(),
            **{name: version(name) for name in _LIBRARIES},
        },
        "evaluation": {
            "phase": result.get("phase"),
            "score_column": result.get("score_column"),
            "by": list(evaluation.own_columns),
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


def _records(note: RecordsNote) -> dict[str, Any]:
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
    """The sizes of the parts that trained a fold's model, chose its epoch and were held out."""
    images = run.images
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
