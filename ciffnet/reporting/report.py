"""The HTML pages. Each is one file, with no script and nothing to fetch."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from ciffnet import __version__
from ciffnet.evaluation.operating_point import in_words
from ciffnet.evaluation.risk import Calibration
from ciffnet.reporting import plots, tables
from ciffnet.reporting.external import External
from ciffnet.reporting.gallery import Gallery, attended_in, patient_name
from ciffnet.runs.folder import Run
from ciffnet.runtime import engines
from ciffnet_support.atomic import write_text
from ciffnet_support.errors import InputError
from ciffnet_support.paths import PathLike
from ciffnet_support.terminal import note

if TYPE_CHECKING:
    from ciffnet.runtime.ensemble import Ensemble, Scored

_MOST_LESIONS = 250
_MOST_HEAT_MAPS = 50


def write_page(template: str, path: Path, **content: Any) -> None:
    pages = Environment(loader=PackageLoader("ciffnet.reporting"), autoescape=True, undefined=StrictUndefined)
    write_text(path, pages.get_template(template).render(version=__version__, **content))


def write_report(
    result: dict[str, Any],
    rows: pd.DataFrame,
    scores: Mapping[str, np.ndarray],
    run: Run | None,
    records: External | PathLike | None,
    path: Path,
) -> None:
    defined = result["auc"] is not None
    figures = {
        "ranking": plots.ranking_curves(rows["label"].to_numpy(), scores),
        "acting": (
            [plots.calibration(result["calibration"], result["risk"])] if result["calibration"] else []
        )
        + ([plots.decision_curve(result["risk"])] if defined and result["risk"] else []),
        "controls": (
            [plots.gains(result["controls"])] if run and result["controls"]["model"]["gain_ci"] else []
        )
        + ([plots.context_sizes(result["context_sizes"])] if defined and result.get("context_sizes") else []),
        "training": [
            plots.training(run, n) for n in run.phases[: result["phase"]] if run.config.epochs[n - 1]
        ]
        if run and "test" not in result
        else [],
    }
    pictures: dict[str, Any] = {"cases": {}, "worst": {}, "thumbnails": {}, "heat": {}, "absent": ""}
    if run and run.description.records.size:
        try:
            _add_gallery(pictures, run, run.trained("all", result["phase"]), rows, scores, records)
        except InputError as error:
            pictures["absent"] = (
                "The gallery is not whole: the run's images or its weights could not be read."
            )
            note(f"Warning: the report has no gallery, or only part of it. {error}")
    point = result.get("operating_point")
    write_page(
        "report.html.j2",
        path,
        result=result,
        headline=tables.headline(result),
        tables=tables.tables_of(result),
        figures=figures,
        **pictures,
        operating_point=in_words(Calibration(**point)) if point else "",
        alone="the retrained no-context model"
        if "no_context" in scores
        else "the model with its context masked",
        settings=run.config.model_dump(exclude={"cache_dir"}) if run else {},
        synthetic=rows["image_name"].str.startswith("SYNTHETIC").all(),
    )


def _add_gallery(
    pictures: dict[str, Any],
    run: Run,
    chosen: Mapping[int, int],
    rows: pd.DataFrame,
    scores: Mapping[str, np.ndarray],
    records: External | PathLike | None,
) -> None:
    external = isinstance(records, External)
    gallery = Gallery(
        records.records if isinstance(records, External) else run.find(run.description.records, records)
    )
    pictures |= {"thumbnails": gallery.thumbnails, "heat": gallery.heat, "worst": gallery.worst(rows)}
    if "masked" in scores:
        attended = records.attended if isinstance(records, External) else attended_in(run, chosen)
        pictures["cases"] = gallery.most_moved(attended, rows, scores.get("no_context", scores["masked"]))
    engine = engines.start()
    from ciffnet.runs.networks import load_networks
    from ciffnet.runtime.passes import Passes

    places = np.array([one.lesion.row for some in pictures["worst"].values() for one in some])
    folds = gallery.records.rows["fold"].to_numpy()[places]
    passes = Passes(engine, run.config.updated({"precision": "float32", "xla": False}))
    with engine.building():
        networks = load_networks(run, chosen)
    if external:
        return gallery.add_heat(passes, networks, places)
    # Each image's map is by the model that scored it.
    for fold, network in zip(chosen, networks, strict=True):
        gallery.add_heat(passes, [network], places[folds == fold])


def write_patient_report(
    ensemble: "Ensemble", found: "Scored", calibration: Calibration | None, models: str, path: Path
) -> None:
    """A page of one patient, whom `found` has scored with its controls."""
    gallery, patient = Gallery(ensemble.records), ensemble.records.rows["patient_id"][found.rows[0]]
    scores, alone = found.mean(), found.mean("masked")
    shown = np.argsort(-scores, kind="stable")[:_MOST_LESIONS]
    gallery.add_heat(ensemble.passes, ensemble.networks, found.rows[shown[:_MOST_HEAT_MAPS]])
    write_page(
        "patient.html.j2",
        path,
        cases=[
            gallery.case(found.rows[n], scores[n], alone[n], found.siblings[n], found.attention[n])
            for n in shown
        ],
        thumbnails=gallery.thumbnails,
        heat=gallery.heat,
        calibration=calibration,
        operating_point=in_words(calibration) if calibration else "",
        synthetic=patient.startswith("SYNTHETIC"),
        patient=patient_name(patient),
        lesions=len(scores),
        models=models,
    )
