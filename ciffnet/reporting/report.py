"""The HTML pages. Each is one file, with no script and nothing to fetch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from ciffnet import __version__
from ciffnet.reporting import plots, tables
from ciffnet.reporting.gallery import Gallery, patient_name
from ciffnet.runs.folder import Run
from ciffnet_support.atomic import write_text
from ciffnet_support.errors import InputError
from ciffnet_support.paths import PathLike
from ciffnet_support.terminal import note
from tfrecords_tools.records import Records

_MOST_LESIONS = 250


def write_page(template: str, path: Path, **content: Any) -> None:
    pages = Environment(loader=PackageLoader("ciffnet.reporting"), autoescape=True, undefined=StrictUndefined)
    write_text(path, pages.get_template(template).render(version=__version__, **content))


def write_report(
    result: dict[str, Any],
    rows: pd.DataFrame,
    scores: Mapping[str, np.ndarray],
    run: Run | None,
    records: PathLike | None,
    path: Path,
) -> None:
    defined = result["auc"] is not None
    figures = {
        "ranking": plots.ranking_curves(rows["label"].to_numpy(), scores)
        + ([plots.calibration(result["calibration"]["bins"])] if result["calibration"] else []),
        "controls": (
            [plots.gains(result["controls"])] if run and result["controls"]["model"]["gain_ci"] else []
        )
        + ([plots.context_sizes(result["context_sizes"])] if defined and result.get("context_sizes") else []),
        "training": [
            plots.training(run, n) for n in run.phases[: result["phase"]] if run.config.epochs[n - 1]
        ]
        if run
        else [],
    }
    cases, thumbnails, absent = {}, {}, ""
    if run and "masked" in scores and not run.config.on_features:
        try:
            gallery = Gallery(run.find(run.description.records, records))
            cases = gallery.most_moved(run, result["phase"], rows, scores.get("no_context", scores["masked"]))
            thumbnails = gallery.thumbnails
        except InputError as error:
            absent = "There is no gallery: the run's images or its attention weights could not be read."
            note(f"Warning: the report has no gallery. {error}")
    write_page(
        "report.html.j2",
        path,
        result=result,
        headline=tables.headline(result),
        tables=tables.tables_of(result),
        figures=figures,
        cases=cases,
        thumbnails=thumbnails,
        absent=absent,
        alone="the retrained no-context model"
        if "no_context" in scores
        else "the model with its context masked",
        settings=run.config.model_dump(exclude={"cache_dir"}) if run else {},
        synthetic=rows["image_name"].str.startswith("SYNTHETIC").all(),
    )


def write_patient_report(
    records: Records,
    rows: np.ndarray,
    scores: np.ndarray,
    siblings: np.ndarray,
    attention: np.ndarray,
    alone: np.ndarray,
    models: str,
    path: Path,
) -> None:
    """A page of one patient's `rows`. `siblings` are places among them, and `alone` has no context."""
    gallery, patient = Gallery(records), records.rows["patient_id"][rows[0]]
    cases = [
        gallery.case(
            rows[n], scores[n], alone[n], np.where(siblings[n] < 0, -1, rows[siblings[n]]), attention[n]
        )
        for n in np.argsort(-scores, kind="stable")[:_MOST_LESIONS]
    ]
    facts = {"patient": patient_name(patient), "lesions": len(rows), "models": models}
    synthetic = patient.startswith("SYNTHETIC")
    write_page(
        "patient.html.j2", path, cases=cases, thumbnails=gallery.thumbnails, synthetic=synthetic, **facts
    )
