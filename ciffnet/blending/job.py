"""`blend`: the members' out-of-fold blend with its figures, and the same blend of their submissions."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from numpy.typing import ArrayLike

from ciffnet.blending import likeness, metadata_checks
from ciffnet.blending.blends import Blends
from ciffnet.blending.pairing import Pair, pair
from ciffnet.blending.submissions import Submission, side_by_side
from ciffnet.predict import predict
from ciffnet.runs.members import Members, read_members
from ciffnet.runs.named_files import Files, paths_of
from ciffnet.runs.score_files import read_test_scores, with_lesion_counts
from tfrecords_tools._support.errors import InputError, counted, listing
from tfrecords_tools._support.files import PathLike, as_paths, write_text
from tfrecords_tools._support.messages import logger, warn
from tfrecords_tools._support.outputs import ResultsFolder
from tfrecords_tools.delimited import column_key, to_csv
from tfrecords_tools.labels import Positive
from tfrecords_tools.names import pair_names
from tfrecords_tools.records import Records
from tfrecords_tools.table import read_table

_OOF = "oof.csv"
_SUBMISSION = "submission.csv"
_SUMMARY = "blend.json"
# `--column` may name these for the labelled table and the members' files, but a test table has none of them.
_NOT_IN_TEST_TABLES = ("score", "target", "diagnosis", "fold")
_PAIRED = {
    "key": "paired by key",
    "name": "paired by name",
    "order": "paired in the order given",
    "run": "scored by the run",
}


class _TestRows(NamedTuple):
    rows: pd.DataFrame
    where: str


def blend(
    run: PathLike | Sequence[PathLike] = (),
    *,
    out: PathLike,
    predictions: Files = (),
    table: PathLike | Sequence[PathLike] = (),
    no_metadata: bool = False,
    submission: Files = (),
    test_table: PathLike | None = None,
    test_records: PathLike | None = None,
    positive: Positive | None = None,
    columns: Mapping[str, str] | None = None,
    diagnoses: Mapping[str, str] | None = None,
    allow_missing: bool = False,
) -> dict[str, Any]:
    """Write the blend, and return the figures of its `blend.json`. The arguments are the command's flags."""
    runs, tables, columns = as_paths(run), as_paths(table), columns or {}
    pairs: list[Pair] = []
    if paths_of(submission) or test_table or test_records:
        if runs and not test_records:
            raise InputError("A --run scores the test images itself. Give them as --test-records.")
        pairs = pair(predictions, submission)
        if not (no_metadata or test_table or test_records):
            raise InputError("The blend uses the test images' metadata. Give --test-table, or --no-metadata.")
    results = ResultsFolder(Path(out), _SUMMARY, (_OOF, _SUBMISSION))
    results.guard([*paths_of(predictions), *tables, *paths_of(submission), test_table])
    members = read_members(runs, predictions, tables, positive, columns, diagnoses, allow_missing)
    headings = {column_key(role): name for role, name in columns.items()}
    doubts = members.doubts()
    if not no_metadata:
        doubts += metadata_checks.about_training(members.rows, "the labelled images", headings)
    blends = Blends(members, metadata=not no_metadata)
    frames = {_OOF: _as_submission(members.rows["image_name"], blends.scores[blends.written])}

    test = _read_test_rows(test_table, test_records, columns)
    if test and not no_metadata:
        doubts += metadata_checks.about_test(members.rows, test.rows, test.where, headings)
    submissions = _submissions(members, runs, test_records, pairs, columns)
    if submissions:
        scores, image_names = side_by_side(submissions, members), submissions[0].scores.index
        doubts += likeness.doubts(submissions, scores, members)
        described = pd.DataFrame()
        if test:
            described = _rows_of(image_names, test)
            doubts += _about_unscored(described, test)
        frames[_SUBMISSION] = _as_submission(image_names, blends.predict(scores, described))

    warnings = [f"Warning: {doubt}" for doubt in doubts]
    summary = blends.summary() | {
        "submissions": [
            {"member": one.member, "source": one.source, "column": one.column, "by": one.by}
            for one in submissions
        ],
        "warnings": warnings,
    }
    _write(results, frames, summary)
    for one in submissions:
        logger.info(f"Test scores of {one.member}: column {one.column} of {one.source}, {_PAIRED[one.by]}.")
    warn(*doubts)
    return summary


def _submissions(
    members: Members,
    runs: Sequence[Path],
    test_records: PathLike | None,
    pairs: Sequence[Pair],
    columns: Mapping[str, str],
) -> list[Submission]:
    """Each member's test scores, or none if no test set was given. Among the members, the runs come first."""
    if not (pairs or test_records):
        return []
    names = list(members.scores)
    of_files = []  # These are read first, since a run takes long to score.
    for member, one in zip(names[len(runs) :], pairs, strict=True):
        column, scores = read_test_scores(one.submission.path, members.positive, columns)
        of_files.append(Submission(member, one.source, column, one.by, scores))
    of_runs = []
    for member, run in zip(names, runs, strict=False):
        scores = predict(run, records=test_records).set_index("image_name")["target"]
        of_runs.append(Submission(member, f"{run}'s prediction", "target", "run", scores))
    return of_runs + of_files


def _read_test_rows(
    table: PathLike | None, records: PathLike | None, columns: Mapping[str, str]
) -> _TestRows | None:
    if table:
        named = {role: name for role, name in columns.items() if column_key(role) not in _NOT_IN_TEST_TABLES}
        try:
            return _TestRows(read_table(table, None, named).rows, Path(table).name)
        except InputError as error:
            raise InputError(f"--test-table: {error}") from None
    if records:
        return _TestRows(Records(records).rows, f"the records {records}")
    return None


def _rows_of(image_names: pd.Index, test: _TestRows) -> pd.DataFrame:
    """The rows of these images, in their order. Lesion counts are from all the rows."""
    places = pair_names(image_names.tolist(), test.rows["image_name"].tolist(), test.where)
    absent = image_names[pd.isna(places)]
    if len(absent):
        raise InputError(
            f"These scored images have no row in {test.where}: {listing(absent)}. Give the --test-table of "
            "the submissions' images."
        )
    return with_lesion_counts(test.rows).iloc[places].reset_index(drop=True)


def _about_unscored(scored: pd.DataFrame, test: _TestRows) -> list[str]:
    names = test.rows["image_name"]
    unscored = names[~names.isin(scored["image_name"])]
    if unscored.empty:
        return []
    return [
        f"no submission scores {counted(len(unscored), 'image')} of {test.where}, so {_SUBMISSION} lacks "
        f"them too: {listing(sorted(unscored), 5)}."
    ]


def _as_submission(image_names: ArrayLike, scores: ArrayLike) -> pd.DataFrame:
    return pd.DataFrame({"image_name": image_names, "target": scores})


def _write(results: ResultsFolder, frames: Mapping[str, pd.DataFrame], summary: dict[str, Any]) -> None:
    if _SUBMISSION not in frames and (earlier := results.path / _SUBMISSION).exists():
        raise InputError(f"{earlier} is of an earlier blend. Choose another --out, or remove it.")
    with results.writing(summary) as scratch:
        for name, frame in frames.items():
            write_text(scratch / name, to_csv(frame))
