"""The HTML reports of `evaluate` and `compare`."""

from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ciffnet import backend
from ciffnet.evaluation.calibration import Calibration
from ciffnet.evaluation.operating_point import describe_calibration
from ciffnet.evaluation.results import Evaluation
from ciffnet.evaluation.sweeps import as_typed, is_keras_object
from ciffnet.reporting import plots, tables
from ciffnet.reporting.gallery import SMALLEST_MOVE, Gallery, stored_attention
from ciffnet.reporting.pages import write_page
from ciffnet.runs.folder import Run
from tfrecords_tools._support.errors import InputError
from tfrecords_tools._support.files import PathLike
from tfrecords_tools._support.messages import warn


def write_comparison(result: dict[str, Any], rows: pd.DataFrame, path: Path) -> None:
    """Write the page of `compare`."""
    write_page(
        "comparison.html.j2",
        path,
        rows,
        result=result,
        thumbnails={},
        heat={},
        tables=tables.comparison_tables(result),
        plots=[plots.gains_over_first(result["recipes" if len(result["recipes"]) > 1 else "models"])],
    )


def write_report(
    evaluation: Evaluation, records: PathLike | None, gallery: bool, heat_maps: bool, path: Path
) -> None:
    """Write the page of `evaluate`.

    Args:
        evaluation: The figures.
        records: The path of the run's records, if they have moved.
        gallery: Whether to show images, with their names and patients.
        heat_maps: Whether the gallery has heat maps.
        path: The file to write.
    """
    result, run = evaluation.result, _first_run(evaluation)
    point = result.get("operating_point")
    settings = run.config.model_dump(exclude={"cache_dir"}) if run else {}
    if "no_context" in evaluation.scores:
        alone = "the retrained no-context model"
    else:
        alone = "the model with its context masked"
    write_page(
        "report.html.j2",
        path,
        evaluation.rows,
        result=result,
        headline=tables.headline(result),
        tables=tables.evaluation_tables(result),
        plots=_plots(evaluation),
        **_gallery_content(evaluation, records, gallery, heat_maps),
        operating_point=describe_calibration(Calibration(**point)) if point else "",
        alone=alone,
        smallest_move=SMALLEST_MOVE,
        shown_seed=run.config.seed if run and len(evaluation.runs) > 1 else None,
        settings={
            key: as_typed(value) if is_keras_object(value) else value for key, value in settings.items()
        },
    )


def _first_run(evaluation: Evaluation) -> Run | None:
    """Of several seeds, the page shows one's lesions and training."""
    return evaluation.runs[0] if evaluation.runs else None


def _plots(evaluation: Evaluation) -> dict[str, list[plots.Plot]]:
    """Draw the plots for which there are figures, by the section of the page."""
    result, run = evaluation.result, _first_run(evaluation)
    has_both_classes = result["auc"] is not None
    ranking = plots.ranking_curves(evaluation.rows["label"], evaluation.scores, result["controls"])

    risks = []
    if result["calibration"]:
        risks.append(plots.calibration_of_scores(result["calibration"]))
    if has_both_classes and result["risk"]:
        risks += [plots.calibration_of_risks(result["risk"]), plots.decision_curve(result["risk"])]

    controls = []
    if run and result["controls"]["model"]["gain_ci"]:
        controls.append(plots.gains_over_controls(result["controls"]))
    if has_both_classes and result.get("context_sizes"):
        controls.append(plots.context_sizes(result["context_sizes"]))

    training = []
    if run and not evaluation.external:
        for phase in run.phases[: result["phase"]]:
            if run.config.epochs[phase - 1]:
                training.append(plots.training_loss(run, phase))
    return {"ranking": ranking, "risks": risks, "controls": controls, "training": training}


def _gallery_content(
    evaluation: Evaluation, records: PathLike | None, wanted: bool, heat_maps: bool
) -> dict[str, Any]:
    """The gallery's part of the page. If a file cannot be read, the page keeps what was made before it."""
    content: dict[str, Any] = {"cases": {}, "worst": {}, "thumbnails": {}, "heat": {}, "absent": ""}
    run, external = _first_run(evaluation), evaluation.external
    if not run or not run.description.records.size:  # Features have no images.
        return content
    if not wanted:
        return content | {"absent": "This page has no images, names or patient ids. --gallery adds them."}
    try:
        gallery = Gallery(external.records if external else run.find(run.description.records, records))
        worst = gallery.worst(evaluation.rows)
        content |= {"thumbnails": gallery.thumbnails, "heat": gallery.heat, "worst": worst}
        if run.uses_context(evaluation.chosen):
            attention = external.attention if external else stored_attention(run, evaluation.chosen)
            alone = evaluation.scores.get("no_context", evaluation.scores["masked"])[0]
            content["cases"] = gallery.most_moved(attention, evaluation.rows, alone)
            content["has_attention"] = gallery.has_attention
        if heat_maps:
            mistakes = chain.from_iterable(worst.values())
            _add_heat_maps(gallery, run, evaluation, np.array([one.lesion.row for one in mistakes]))
    except InputError as error:
        content["absent"] = "The gallery is incomplete: the run's images or its weights could not be read."
        warn(f"the report has no gallery, or only part of it. {error}")
    return content


def _add_heat_maps(gallery: Gallery, run: Run, evaluation: Evaluation, rows: np.ndarray) -> None:
    """Each row's map is by the models that scored it: all of them on test records, and else its fold's."""
    engine = backend.start()
    from ciffnet.inference.predictor import Predictor
    from ciffnet.runs.networks import load_networks

    predictor = Predictor(engine, run.config.updated({"precision": "float32", "xla": False}))
    with engine.building():
        networks = load_networks(run, evaluation.chosen)
    if evaluation.external:
        gallery.add_heat(predictor, networks, rows)
    else:
        folds = gallery.records.rows["fold"].to_numpy()[rows]
        for fold, network in zip(evaluation.chosen, networks, strict=True):
            gallery.add_heat(predictor, [network], rows[folds == fold])
