"""`blend`: the members' out-of-fold blend with its figures, and the same blend of their submissions."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from numpy.typing import ArrayLike

from ciffnet.blending.blends import Blends
from ciffnet.inference.prediction import predict
from ciffnet.runs.members import read_members
from ciffnet.runs.score_files import read_submission, with_lesion_counts
from ciffnet_support.atomic import write_json, write_text
from ciffnet_support.errors import InputError, listing
from ciffnet_support.outputs import guard_outputs
from ciffnet_support.paths import PathLike, as_paths
from tfrecords_tools.delimited import column_key, to_csv
from tfrecords_tools.labels import Positive
from tfrecords_tools.names import image_key
from tfrecords_tools.records import Records
from tfrecords_tools.table import read_table

_OOF = "oof.csv"
_SUBMISSION = "submission.csv"
_SUMMARY = "blend.json"
# `--column` may name these for the labelled table and the members' files, but a test table has none of them.
_NOT_IN_TEST_TABLES = ("score", "target", "diagnosis", "fold")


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
    guard_outputs(
        files={f"--out ({name})": Path(out, name) for name in (_OOF, _SUBMISSION, _SUMMARY)},
        inputs=[*runs, *files, *tables, *submissions, test_table, test_records],
    )
    members = read_members(runs, files, tables, positive, columns, diagnoses, allow_missing)

    test_scores = [read_submission(path, positive or "melanoma") for path in submissions]
    test_rows = None
    if test_records:
        test_rows = Records(test_records).rows
        of_runs = [predict(one, records=test_records).set_index("image_name")["target"] for one in runs]
        test_scores = of_runs + test_scores  # Among the members, too, the runs come first.
    if test_table:
        test_rows = _read_test_table(Path(test_table), columns or {})

    blends = Blends(members, metadata=not no_metadata)
    summary = blends.summary()
    frames = {_OOF: _as_submission(members.rows["image_name"], blends.scores[blends.written])}
    if test_scores:
        by_member = dict(zip(members.scores, test_scores, strict=True))
        frames[_SUBMISSION] = _blend_submissions(blends, by_member, test_rows)
    _write(Path(out), frames, summary)
    return summary


def _read_test_table(path: Path, columns: Mapping[str, str]) -> pd.DataFrame:
    named = {role: name for role, name in columns.items() if column_key(role) not in _NOT_IN_TEST_TABLES}
    return read_table([path], None, named).rows


def _blend_submissions(
    blends: Blends, by_member: Mapping[str, pd.Series], rows: pd.DataFrame | None
) -> pd.DataFrame:
    """One submission from each member's scores by image name, in the order of the first member's."""
    scores = _side_by_side(by_member)
    described = pd.DataFrame() if rows is None else _rows_of(scores.index, rows)
    image_names = next(iter(by_member.values())).index
    return _as_submission(image_names, blends.predict(scores.reset_index(drop=True), described))


def _side_by_side(by_member: Mapping[str, pd.Series]) -> pd.DataFrame:
    """A column for each member and a row for each `image_key`. All must have scored the same images."""
    keyed = {name: scores.set_axis(scores.index.map(image_key)) for name, scores in by_member.items()}
    first = next(iter(keyed))
    keys = keyed[first].index
    for name, scores in keyed.items():
        odd = keys.symmetric_difference(scores.index)
        if len(odd):
            raise InputError(f"The test scores of {first} and {name} differ in these images: {listing(odd)}.")
    return pd.DataFrame({name: scores[keys].to_numpy() for name, scores in keyed.items()}, keys)


def _rows_of(keys: pd.Index, rows: pd.DataFrame) -> pd.DataFrame:
    """The rows of these images, in their order. Lesion counts are from all the rows."""
    keyed = with_lesion_counts(rows).set_axis(rows["image_name"].map(image_key).to_numpy())
    absent = keys.difference(keyed.index)
    if len(absent):
        raise InputError(f"The test table or records lack these scored images: {listing(absent)}.")
    return keyed.loc[keys].reset_index(drop=True)


def _as_submission(image_names: ArrayLike, scores: ArrayLike) -> pd.DataFrame:
    return pd.DataFrame({"image_name": image_names, "target": scores})


def _write(out: Path, frames: Mapping[str, pd.DataFrame], summary: dict[str, Any]) -> None:
    if _SUBMISSION not in frames and (out / _SUBMISSION).exists():
        raise InputError(f"{out / _SUBMISSION} is of an earlier blend. Choose another --out, or remove it.")
    for name, frame in frames.items():
        write_text(out / name, to_csv(frame))
    write_json(out / _SUMMARY, summary)
