"""The commands as functions. Each takes its command's flags as arguments; see docs/reference.md."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ciffnet.baselines.on_folds import baselines
from ciffnet.baselines.ph2_tables import ph2_baselines
from ciffnet.blending import job as blending
from ciffnet.config import LARGEST_CONTEXT, Precision
from ciffnet.evaluation.operating_point import calibration_at, in_words
from ciffnet.inference.saved_model import export, load
from ciffnet.inference.submission import joined_vectors, open_inputs, remark, with_details
from ciffnet.reporting import comparing
from ciffnet.reporting import job as reporting
from ciffnet.reporting.report import write_patient_report
from ciffnet.runs.folder import Run, describe_choice
from ciffnet.runs.members import read_members
from ciffnet.runs.score_files import read_submission
from ciffnet.runtime import engines
from ciffnet.training.job import train
from ciffnet_support.atomic import write_text
from ciffnet_support.errors import InputError, RunError
from ciffnet_support.outputs import guard_outputs
from ciffnet_support.paths import PathLike, as_paths, is_stream
from ciffnet_support.terminal import note
from tfrecords_tools import preparation
from tfrecords_tools.delimited import column_key, to_csv
from tfrecords_tools.features import write_features
from tfrecords_tools.in_memory import takes_data
from tfrecords_tools.labels import Positive
from tfrecords_tools.records import Records
from tfrecords_tools.table import read_table

__all__ = [
    "InputError", "RunError",
    "baselines", "blend", "compare", "evaluate", "export", "load", "model_inputs", "ph2_baselines",
    "predict", "prepare", "train",
]  # fmt: skip
_NOT_IN_TESTS = ("score", "target", "diagnosis", "fold")

prepare = takes_data(preparation.prepare)
evaluate = takes_data(reporting.evaluate)
compare = takes_data(comparing.compare)


@takes_data
def predict(
    run: PathLike,
    *,
    records: PathLike | None = None,
    images: PathLike | None = None,
    features: PathLike | None = None,
    table: PathLike | Sequence[PathLike] = (),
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
    precision: Precision = "auto",
) -> pd.DataFrame:
    """Return the names and `target` in the input's order. The arguments are `ciffnet predict`'s flags."""
    opened, tables = Run(run), as_paths(table)
    if name_column == "target" or not re.fullmatch(r"\w[\w .-]*", name_column):
        raise InputError(f"--name-column needs a plain name, such as isic_id, not {name_column!r}.")
    if not 0 <= tta <= 8:
        raise InputError(f"--tta counts the flips and quarter turns to average, up to 8, not {tta}.")
    asked_for_context = bool(context)
    context = opened.config.context if context is None else context
    if not 0 <= context <= LARGEST_CONTEXT:
        raise InputError(f"--context must be from 0 to {LARGEST_CONTEXT}, not {context}.")
    opened.config.updated({"precision": precision})  # A bad value is named before any work.
    if patient is not None and not report:
        raise InputError("--patient chooses whom --report shows. Give --report too.")
    if (sensitivity, prevalence) != (None, None) and not (details or report):
        raise InputError("--sensitivity and --prevalence shape what --details and --report give. Add one.")
    outputs = {"--out": out, "--report": report, "--features-out": features_out}
    guard_outputs(files=outputs, inputs=[run, records, images, features, *tables])
    if features_out and Path(features_out).suffix != ".npz" and not is_stream(Path(features_out)):
        raise InputError(f"--features-out must end in .npz, and {features_out} does not.")
    chosen, calibration = opened.trained(fold, phase), None
    if details or report:
        wanted = opened.config.sensitivity if details and sensitivity is None else sensitivity
        calibration = calibration_at(opened, chosen, wanted, prevalence)
    if asked_for_context and not opened.uses_context(chosen):
        note(f"Warning: --context has no effect, since {describe_choice(chosen)} judges each lesion alone.")
    for role in sorted({"target", "fold"}.intersection(map(column_key, columns or {}))):
        note(f"Warning: --column {role} has no effect, since scoring reads neither labels nor folds.")
    engines.start()
    with open_inputs(opened, records, images, features, tables, columns or {}) as inputs:
        rows = inputs.rows
        if patient is not None and patient not in set(rows["patient_id"]):
            raise InputError(f"--patient: there is no patient {patient!r}.")
        remark(opened, inputs, chosen)
        from ciffnet.runtime.ensemble import load_ensemble

        ensemble, each, vectors = load_ensemble(opened, chosen, inputs, precision, max(tta, 1)), [], []
        for part in ensemble.in_parts(context):
            each.append(part.probabilities["score"])
            vectors += [part.vectors] * bool(features_out)
        scored = pd.DataFrame({name_column: rows["image_name"], "target": np.hstack(each).mean(axis=0)})
        if details and calibration:
            note(in_words(calibration))
            scored = pd.concat([scored, with_details(rows, np.hstack(each), calibration)], axis=1)
        order = inputs.in_table_order()
        submission = scored.iloc[order].reset_index(drop=True)
        if out:
            write_text(Path(out), to_csv(submission))
        if features_out:
            write_features(Path(features_out), rows["image_name"][order], joined_vectors(vectors)[order])
        if report:
            patient = rows["patient_id"][scored["target"].idxmax()] if patient is None else patient
            found = ensemble.score(np.flatnonzero(rows["patient_id"] == patient), context, controls=True)
            write_patient_report(ensemble, found, calibration, describe_choice(chosen), Path(report))
    return submission


@takes_data
def model_inputs(
    run: PathLike,
    *,
    records: PathLike | None = None,
    images: PathLike | None = None,
    features: PathLike | None = None,
    table: PathLike | Sequence[PathLike] = (),
    columns: Mapping[str, str] | None = None,
    fold: int | str = "all",
    phase: int | None = None,
) -> list[tuple[list[str], dict[str, np.ndarray]]]:
    """Each patient's image names, and the inputs with which `load`'s model scores them as `predict` does."""
    opened = Run(run)
    with open_inputs(opened, records, images, features, as_paths(table), columns or {}) as inputs:
        engines.load()
        from ciffnet.inference.keras_model import patient_inputs
        from ciffnet.runs.networks import load_networks

        fold, phase = max(opened.trained(fold, phase).items(), key=lambda pair: pair[1])
        return list(patient_inputs(load_networks(opened, {fold: phase})[0], inputs))


@takes_data
def blend(
    run: PathLike | Sequence[PathLike] = (),
    *,
    out: PathLike,
    predictions: PathLike | Sequence[PathLike] = (),
    table: PathLike | Sequence[PathLike] = (),
    no_metadata: bool = False,
    submission: PathLike | Sequence[PathLike] = (),
    test_table: PathLike | None = None,
    test_records: PathLike | None = None,
    positive: Positive | None = None,
    columns: Mapping[str, str] | None = None,
    diagnoses: Mapping[str, str] | None = None,
    allow_missing: bool = False,
) -> dict[str, Any]:
    """Write the blend, and return the figures of its `blend.json`. The arguments are the command's flags."""
    runs, files, tables, submissions = map(as_paths, (run, predictions, table, submission))
    if submissions or test_table or test_records:
        if len(submissions) != len(files) or (runs and not test_records):
            raise InputError(
                "Give one --submission for each --predictions, and --test-records for any --run."
            )
        if not (no_metadata or test_table or test_records):
            raise InputError("The blend uses the test images' metadata. Give --test-table, or --no-metadata.")
    inputs = [*runs, *files, *tables, *submissions, test_table, test_records]
    guard_outputs(files={f"--out ({name})": Path(out, name) for name in blending.FILES}, inputs=inputs)
    members = read_members(runs, files, tables, positive, columns, diagnoses, allow_missing)
    tests, test_rows = [read_submission(path, positive or "melanoma") for path in submissions], None
    if test_records:
        test_rows = Records(test_records).rows
        tests = [predict(one, records=test_records).set_index("image_name")["target"] for one in runs] + tests
    if test_table:
        named = {
            role: name for role, name in (columns or {}).items() if column_key(role) not in _NOT_IN_TESTS
        }
        test_rows = read_table([Path(test_table)], None, named).rows
    return blending.blend(members, Path(out), not no_metadata, tests, test_rows)
