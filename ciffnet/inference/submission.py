"""`predict`: a run and some images to a Kaggle submission."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ciffnet.config import LARGEST_CONTEXT
from ciffnet.runs import Run, describe_choice
from ciffnet.runtime.cluster import cluster
from tfrecords_tools.atomic import require_file_place, write_text
from tfrecords_tools.delimited import to_csv
from tfrecords_tools.errors import InputError
from tfrecords_tools.preparation import PathLike, as_paths, prepare_for_scoring
from tfrecords_tools.records import Records
from tfrecords_tools.terminal import note

if TYPE_CHECKING:
    from ciffnet.inference.ensemble import Ensemble


def predict(
    run: PathLike,
    *,
    records: PathLike | None = None,
    images: PathLike | None = None,
    table: PathLike | Sequence[PathLike] = (),
    out: PathLike | None = None,
    phase: int | None = None,
    fold: int | str = "all",
    tta: int = 1,
    context: int | None = None,
    columns: Mapping[str, str] | None = None,
    report: PathLike | None = None,
    patient: str | None = None,
) -> pd.DataFrame:
    """Return `image_name` and `target` in the input's order. The arguments are `ciffnet predict`'s flags."""
    opened, tables = Run(run), as_paths(table)
    if (records is None) == (images is None) or (records and tables):
        raise InputError("Give either --records, or --images with an optional --table.")
    if not 0 <= tta <= 8:
        raise InputError(f"--tta counts the flips and quarter turns to average, up to 8, not {tta}.")
    context = opened.config.context if context is None else context
    if not 0 <= context <= LARGEST_CONTEXT:
        raise InputError(f"--context must be from 0 to {LARGEST_CONTEXT}, not {context}.")
    if patient is not None and not report:
        raise InputError("--patient chooses whom --report shows. Give --report too.")
    for place in filter(None, (out, report)):
        require_file_place(Path(place), tables)
    chosen, known = opened.trained(fold, phase), opened.description.records
    with TemporaryDirectory() as scratch:
        if records:
            inputs = Records(records)
            known.check_compatible(inputs)
        else:
            place = Path(scratch, "records")
            source = Path(images or "")
            inputs = prepare_for_scoring(source, tables, place, known.size, known.geometry, columns or {})
        rows = inputs.rows
        if patient is not None and patient not in set(rows["patient_id"]):
            raise InputError(f"--patient: there is no patient {patient!r}.")
        _remark(opened, inputs, chosen)
        cluster().announce(opened.config.updated({"precision": "float32"}))
        from ciffnet.inference.ensemble import Ensemble
        from ciffnet.inference.weights import load_networks

        ensemble = Ensemble(load_networks(opened, chosen), inputs, max(tta, 1))
        scored = pd.DataFrame({"image_name": rows["image_name"], "target": ensemble.probabilities(context)})
        submission = scored.iloc[inputs.in_table_order()].reset_index(drop=True)
        if out:
            write_text(Path(out), to_csv(submission))
        if report:
            patient = rows["patient_id"][scored["target"].idxmax()] if patient is None else patient
            _report(ensemble, patient, context, describe_choice(chosen), Path(report))
    return submission


def _remark(run: Run, inputs: Records, chosen: Mapping[int, int]) -> None:
    known, manifest = run.description.records, inputs.manifest
    note(f"Scoring {manifest.images} images of {manifest.patients} patients with {describe_choice(chosen)}.")
    if manifest.size != known.size:
        note(f"Warning: these records are {manifest.size} px, and the run trained on {known.size} px ones.")
    if inputs.fingerprint == known.fingerprint:
        note("Warning: the run trained on these images. Judge it by `evaluate`, not by these scores.")
    if manifest.skipped:
        note(f"Warning: {len(manifest.skipped)} images were skipped by `prepare`, and get no row.")
    if run.config.uses_context and max(chosen.values()) > 1 and manifest.patients == manifest.images > 1:
        note("Warning: no patient has two images (does the table have patient ids?), so none has context.")


def _report(ensemble: "Ensemble", patient: str, context: int, models: str, path: Path) -> None:
    from ciffnet.evaluation.gallery import Gallery
    from ciffnet.evaluation.report import write_patient_report

    records = ensemble.records
    rows = np.flatnonzero(records.rows["patient_id"] == patient)
    judged, alone = ensemble.judge(rows, context), ensemble.judge(rows, 0).probability
    gallery = Gallery(records)
    siblings = np.where(judged.siblings < 0, -1, rows[judged.siblings])
    cases = [
        gallery.case(rows[n], judged.probability[n], alone[n], siblings[n], judged.attention[n])
        for n in np.argsort(-judged.probability, kind="stable")[:250]
    ]
    write_patient_report(patient, len(rows), models, cases, gallery, path)
