"""`predict`: a run's scores for new images, as a submission, with details, or on a patient's page."""

if __name__ == "__main__":  # This comes before the imports, so that `--help` is quick.
    from ciffnet.cli import run_alone

    run_alone("predict")

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ciffnet import backend
from ciffnet.checks import drift
from ciffnet.checks.image_check import ImageCheck, check_for, describe_warnings, served_by, unchecked
from ciffnet.config import LARGEST_CONTEXT, MOST_TEST_TIME_VIEWS, Precision
from ciffnet.evaluation.operating_point import calibration_at, describe_calibration
from ciffnet.inference.submission import (
    Inputs,
    check_overlap,
    is_submission,
    joined_vectors,
    warn_about_inputs,
    with_details,
)
from ciffnet.reporting.pages import page_output
from ciffnet.runs.folder import Run, describe_choice
from tfrecords_tools._support.errors import InputError
from tfrecords_tools._support.files import PathLike, is_stream, write_text
from tfrecords_tools._support.messages import logger, warn
from tfrecords_tools._support.outputs import Output, guard_outputs
from tfrecords_tools.features import Vectors, is_written_features, write_features
from tfrecords_tools.images.in_memory import Images
from tfrecords_tools.tables.columns import column_key
from tfrecords_tools.tables.files import Tables
from tfrecords_tools.tables.metadata import read_facts
from tfrecords_tools.tables.output import to_csv

if TYPE_CHECKING:
    from ciffnet.inference.ensemble import Ensemble


def predict(
    run: PathLike,
    *,
    records: PathLike | None = None,
    images: Images | None = None,
    features: Vectors | None = None,
    table: Tables = (),
    out: PathLike | None = None,
    phase: int | None = None,
    fold: int | str = "all",
    tta: int = 1,
    context: int | None = None,
    columns: Mapping[str, str] | None = None,
    report: PathLike | None = None,
    patient: str | None = None,
    name_column: str = "image_name",
    details: bool = False,
    sensitivity: float | None = None,
    prevalence: float | None = None,
    features_out: PathLike | None = None,
    precision: Precision = "float32",
    age: float | None = None,
    sex: str | None = None,
    site: str | None = None,
    heat_maps: bool = False,
) -> pd.DataFrame:
    """Score lesions beside their patients' other lesions.

    Args:
        run: A trained run.
        records: What to score. Or give `images` or `features`.
        images: A folder, zip file or TFRecords, or PIL images or arrays. Without a table they are one
            patient's.
        features: Vectors, for a run on features.
        table: Their patients and metadata, as files or frames.
        out: Where to write the scores, if anywhere.
        phase: The phase to use. By default it is each fold's last.
        fold: One fold, or "all" for the mean of every trained one.
        tta: How many flips and quarter turns to average, up to 8.
        context: The most siblings for each lesion. By default it is the run's `scoring_context`.
        columns: The table's own headings, by role.
        report: Where to write a page about one patient.
        patient: Whom that page shows. By default it is the patient with the top score.
        name_column: The heading of the images' names in the result.
        details: Whether to add each lesion's risk, flag, rank, spread, metadata and warning.
        sensitivity: The share of positives to flag. By default it is the run's.
        prevalence: The prevalence at your site, for the risks. By default it is the run's.
        features_out: Where to write the feature vectors, as `.npz`.
        precision: "auto" uses mixed precision on a GPU or TPU, which changes the scores slightly.
        age: With no table, the patient's age.
        sex: With no table, the patient's sex.
        site: With no table, the site of all the lesions.
        heat_maps: Whether to add heat maps to the page.

    Returns:
        A frame of the names and `target`, which is the score, in the input's order.

    Example:
        ```python
        scores = api.predict("runs/first", images="data/jpeg/test", table="data/test.csv")
        ```
    """
    opened = Run(run)
    inputs = Inputs.of(records, images, features, table, columns, read_facts(age, sex, site))
    _check_values(name_column, tta, context)
    opened.config.updated({"precision": precision})  # This refuses a bad value before any work is done.
    if patient is not None and not report:
        raise InputError("--patient chooses whom --report shows. Give --report too.")
    if heat_maps and not report:
        raise InputError("--heat-maps adds to the page of --report. Give --report too.")
    if (sensitivity, prevalence) != (None, None) and not (details or report):
        raise InputError("--sensitivity and --prevalence shape what --details and --report give. Add one.")
    outputs = {
        "--out": Output(out, "a file of scores as `predict` writes them", is_submission),
        "--report": page_output(report),
        "--features-out": Output(
            features_out, "a file of vectors as `predict` writes them", is_written_features
        ),
    }
    guard_outputs(files=outputs, inputs=inputs.paths)
    if features_out and Path(features_out).suffix != ".npz" and not is_stream(Path(features_out)):
        raise InputError(f"--features-out must end in .npz, and {features_out} does not.")
    if features_out and not (opened.description.records.size or opened.description.records.features):
        raise InputError(f"{run} takes a table's columns alone, and so has nothing for --features-out.")
    chosen, calibration = opened.trained(fold, phase), None
    if details or report:
        wanted = opened.config.sensitivity if details and sensitivity is None else sensitivity
        calibration = calibration_at(opened, chosen, wanted, prevalence, context)
    _warn_of_unused_flags(opened, chosen, context, inputs.columns)
    siblings = opened.config.scoring_context if context is None else context

    backend.start()
    from ciffnet.inference.ensemble import load_ensemble

    with inputs.opened_for(opened) as scored_records:
        rows, order = scored_records.rows, scored_records.in_table_order()
        if patient is not None and patient not in set(rows["patient_id"]):
            raise InputError(f"--patient: there is no patient {patient!r}.")
        check_overlap(opened, scored_records, chosen, writes_vectors=bool(features_out))
        warn_about_inputs(opened, scored_records, chosen, inputs.have_a_table)
        check = check_for(opened, chosen, scored_records)
        for message in unchecked(opened, chosen, check):
            logger.info(message)
        ensemble = load_ensemble(opened, chosen, scored_records, precision, max(tta, 1))
        by_fold, vectors = _score_all(ensemble, siblings, check, keep_vectors=bool(features_out))
        warnings = check.warnings()
        scores = pd.DataFrame({name_column: rows["image_name"], "target": by_fold.mean(axis=0)})
        if details and calibration:
            logger.info(describe_calibration(calibration))
            scores = pd.concat([scores, with_details(rows, by_fold, calibration, warnings)], axis=1)
        submission = scores.iloc[order].reset_index(drop=True)
        if out:
            write_text(Path(out), to_csv(submission))
        if features_out:
            write_features(Path(features_out), rows["image_name"][order], joined_vectors(vectors)[order])
        if report:
            from ciffnet.reporting.patient import Scoring, write_patient_page  # It is slow to import.

            shown = rows["patient_id"][scores["target"].idxmax()] if patient is None else patient
            found = ensemble.score(np.flatnonzero(rows["patient_id"] == shown), siblings, controls=True)
            scoring = Scoring(opened, chosen, siblings, calibration)
            write_patient_page(scoring, ensemble, found, warnings, heat_maps, Path(report))
    return submission


def _check_values(name_column: str, tta: int, context: int | None) -> None:
    if name_column == "target" or not re.fullmatch(r"\w[\w .-]*", name_column):
        raise InputError(f"--name-column needs a plain name, such as isic_id, not {name_column!r}.")
    if not 0 <= tta <= MOST_TEST_TIME_VIEWS:
        raise InputError(f"--tta counts the flips and quarter turns to average, up to 8, not {tta}.")
    if context is not None and not 0 <= context <= LARGEST_CONTEXT:
        raise InputError(f"--context must be from 0 to {LARGEST_CONTEXT}, not {context}.")


def _warn_of_unused_flags(
    run: Run, chosen: Mapping[int, int], context: int | None, columns: Mapping[str, str]
) -> None:
    if context and not run.uses_context(chosen):
        warn(f"--context has no effect, since {describe_choice(chosen)} judges each lesion alone.")
    for role in sorted({"target", "fold"}.intersection(map(column_key, columns))):
        warn(f"--column {role} has no effect, since scoring reads neither labels nor folds.")


def _score_all(
    ensemble: "Ensemble", siblings: int, check: ImageCheck, keep_vectors: bool
) -> tuple[np.ndarray, list[list[np.ndarray]]]:
    """Each fold's probabilities of all rows and, if they are to be kept, each part's vectors by fold.

    It warns of the images in which `check` finds a fault.
    """
    probabilities, vectors = [], []
    contexts: dict[int, np.ndarray] = {}
    for part in ensemble.in_parts(siblings, check=check):
        faulty = part.rows[check.faults.loc[part.rows].any(axis=1)]
        contexts |= served_by(faulty, part.rows, part.siblings)
        probabilities.append(part.probabilities["score"])
        if keep_vectors:
            vectors.append(part.vectors)
    if contexts:
        warn(describe_warnings(ensemble.records.rows["image_name"], check.warnings(), contexts))
    return np.hstack(probabilities), vectors


def model_inputs(
    run: PathLike,
    *,
    records: PathLike | None = None,
    images: Images | None = None,
    features: Vectors | None = None,
    table: Tables = (),
    columns: Mapping[str, str] | None = None,
    fold: int | str = "all",
    phase: int | None = None,
    age: float | None = None,
    sex: str | None = None,
    site: str | None = None,
) -> list[tuple[list[str], dict[str, np.ndarray]]]:
    """Make the inputs with which the model of `load`, or a Keras or ONNX export, scores as `predict` does.

    Args:
        run: A trained run.
        records: What to score. Or give `images` or `features`, with the other arguments as for `predict`.
        images: Images.
        features: Vectors, for a run on features.
        table: Their patients and metadata.
        columns: The table's own headings, by role.
        fold: The fold that the model was loaded for.
        phase: The phase that it was loaded for.
        age: With no table, the patient's age.
        sex: With no table, the patient's sex.
        site: With no table, the site of all the lesions.

    Returns:
        For each patient, the images' names and a dict of the model's inputs.

    Example:
        ```python
        for names, inputs in api.model_inputs("runs/first", records="records/test"):
            print(names, model(inputs)["probability"])
        ```
    """
    opened = Run(run)
    inputs = Inputs.of(records, images, features, table, columns, read_facts(age, sex, site))
    with inputs.opened_for(opened) as scored_records:
        chosen = opened.trained(fold, phase)
        warn(
            *drift.about_scoring(
                opened, scored_records, "these inputs", opened.uses_context(chosen), inputs.have_a_table
            )
        )
        backend.load()
        from ciffnet.inference.keras_model import patient_inputs
        from ciffnet.runs.networks import load_networks

        # The fold that has trained furthest takes every input that the others do.
        furthest, its_phase = max(chosen.items(), key=lambda pair: pair[1])
        [network] = load_networks(opened, {furthest: its_phase})
        return list(patient_inputs(network, scored_records))
