"""`blend`: weighs several models' scores into one, out of fold and on a test set."""

if __name__ == "__main__":  # This comes before the imports, so that `--help` is quick.
    from ciffnet.cli import run_alone

    run_alone("blend")

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from ciffnet.evaluation import submissions
from ciffnet.evaluation.blending import Blends
from ciffnet.evaluation.model_scores import ModelScores, read_models
from ciffnet.evaluation.score_files import read_test_scores, with_lesion_counts
from ciffnet.evaluation.submissions import Submission
from ciffnet.predict import predict
from tfrecords_tools._support.errors import InputError, counted, listing
from tfrecords_tools._support.files import PathLike, as_paths, write_text
from tfrecords_tools._support.messages import logger, warn
from tfrecords_tools._support.outputs import ResultsFolder
from tfrecords_tools.labels import Positive
from tfrecords_tools.names import pair_names
from tfrecords_tools.records import Records
from tfrecords_tools.tables.columns import column_key
from tfrecords_tools.tables.files import Scores, Tables, TableSource, as_sources
from tfrecords_tools.tables.frames import RowNames
from tfrecords_tools.tables.output import to_csv
from tfrecords_tools.tables.table import read_table

_OOF = "oof.csv"
_SUBMISSION = "submission.csv"
_SUMMARY = "blend.json"
# `--column` may name these for the labelled table and the models' files, but a test table has none of them.
_NOT_IN_TEST_TABLES = ("score", "target", "diagnosis", "fold")
_PAIRED = {"key": "paired by key", "order": "paired in the order given"}


def blend(
    run: PathLike | Sequence[PathLike] = (),
    *,
    out: PathLike,
    predictions: Scores = (),
    table: Tables = (),
    no_metadata: bool = False,
    submission: Scores = (),
    test_table: Tables | None = None,
    test_records: PathLike | None = None,
    positive: Positive | None = None,
    columns: Mapping[str, str] | None = None,
    diagnoses: Mapping[str, str] | None = None,
    allow_missing: bool = False,
) -> dict[str, Any]:
    """Combine several models' scores, cross-validate the blend, and write a submission.

    Args:
        run: Runs' folders. Each is blended at its last phase.
        out: The folder for `oof.csv`, `submission.csv` and `blend.json`.
        predictions: Scores of out-of-fold scores, or a dict of them by the models' names.
        table: The labels, patients and metadata of `predictions`, unless those hold their own.
        no_metadata: Whether to blend the scores alone, without age, sex, site, lesion count and visits.
        submission: The test scores of each of `predictions`, in the same order or under the same keys.
        test_table: The test images' patients and metadata.
        test_records: Test records, which each run scores.
        positive: What counts as positive, "melanoma" or "malignant". The default is the run's, or melanoma.
        columns: The headings of columns by their role, such as `{"score": "pred"}`.
        diagnoses: What the table's own words for diagnoses mean, as in `prepare`.
        allow_missing: Whether to leave out the images that lack a score, instead of refusing them.

    Returns:
        What `blend.json` holds: the figures of the `blends`, the models' `weights`, and the `submissions`.

    Example:
        ```python
        result = api.blend(["runs/b0", "runs/b3"], test_records="records/test", out="blend")
        print(result["weights"])
        ```
    """
    runs, tables, columns = as_paths(run), as_sources(table, "table"), columns or {}
    of_models, files = as_sources(predictions, "predictions"), as_sources(submission, "submission")
    test_tables, paired_by = as_sources(test_table, "test_table"), "order"
    if has_test_set := bool(files or test_tables or test_records):
        if runs and not test_records:
            raise InputError("A --run scores the test images itself. Give them as --test-records.")
        files, paired_by = submissions.pair_files(of_models, files)
        if not (no_metadata or test_tables or test_records):
            raise InputError("The blend uses the test images' metadata. Give --test-table, or --no-metadata.")
    folder = ResultsFolder(Path(out), _SUMMARY, (_OOF, _SUBMISSION))
    folder.guard([one.path for one in (*of_models, *tables, *files, *test_tables)])

    models = read_models(runs, of_models, tables, positive, columns, diagnoses, allow_missing)
    headings = {column_key(role): name for role, name in columns.items()}
    warnings = models.warnings()
    if not no_metadata:
        warnings += submissions.check_training_metadata(models.rows, headings)
    blends = Blends(models, metadata=not no_metadata)
    outputs = {_OOF: (models.rows["image_name"], blends.scores[blends.written])}

    tested: list[Submission] = []
    if has_test_set:
        test_rows, where, row_names = _read_test_rows(test_tables, test_records, columns)
        if not no_metadata:
            warnings += submissions.check_test_metadata(models.rows, test_rows, where, headings)
        tested = _read_submissions(models, files, paired_by, test_records, columns, row_names)
        scores = submissions.side_by_side(tested, models)
        warnings += submissions.check_test_scores(tested, scores, models)
        if test_tables or test_records:
            test_rows, unscored = _match_test_rows(scores.index, test_rows, where)
            warnings += unscored
        outputs[_SUBMISSION] = (scores.index, blends.predict(scores, test_rows))
    elif (earlier := folder.path / _SUBMISSION).exists():
        raise InputError(f"{earlier} is of an earlier blend. Choose another --out, or remove it.")

    summary = blends.summary() | {
        "submissions": [
            {"member": one.model, "source": one.source, "column": one.column, "by": one.by} for one in tested
        ],
        "warnings": [f"Warning: {warning}" for warning in warnings],
    }
    with folder.writing(summary) as scratch:
        for name, (image_names, blended) in outputs.items():
            write_text(scratch / name, to_csv(pd.DataFrame({"image_name": image_names, "target": blended})))
    for one in tested:
        if one.by in _PAIRED:
            logger.info(
                f"Test scores of {one.model}: column {one.column} of {one.source}, {_PAIRED[one.by]}."
            )
    warn(*warnings)
    return summary


def _read_submissions(
    models: ModelScores,
    files: Sequence[TableSource],
    paired_by: str,
    test_records: PathLike | None,
    columns: Mapping[str, str],
    row_names: RowNames,
) -> list[Submission]:
    """Get each model's test scores: a run scores the test records, and any other model has a file."""
    names = list(models.scores)
    of_files = []  # These are read first, since a run takes long to score.
    for name, file in zip(names[len(models.runs) :], files, strict=True):
        column, scores = read_test_scores(file, models.positive, columns, row_names)
        of_files.append(Submission(name, submissions.called(file, files), column, paired_by, scores))
    of_runs = []
    for name, run in zip(names, models.runs, strict=False):
        scores = predict(run.path, records=test_records).set_index("image_name")["target"]
        of_runs.append(Submission(name, f"{run.path}'s prediction", "target", "run", scores))
    return of_runs + of_files


def _read_test_rows(
    tables: Sequence[TableSource], records: PathLike | None, columns: Mapping[str, str]
) -> tuple[pd.DataFrame, str, RowNames]:
    """Read the test images' patients and metadata, if they were given, and say where they are from."""
    if tables:
        named = {role: name for role, name in columns.items() if column_key(role) not in _NOT_IN_TEST_TABLES}
        try:
            table = read_table(tables, None, named)
            return table.rows, listing(one.file_name for one in tables), table.row_names
        except InputError as error:
            raise InputError(f"--test-table: {error}") from None
    if records:
        return Records(records).rows, f"the records {records}", RowNames()
    return pd.DataFrame(), "", RowNames()


def _match_test_rows(image_names: pd.Index, rows: pd.DataFrame, where: str) -> tuple[pd.DataFrame, list[str]]:
    """Return the scored images' rows in their order, and a warning if some rows have no score."""
    indices = pair_names(image_names.tolist(), rows["image_name"].tolist(), where)
    if len(absent := image_names[pd.isna(indices)]):
        raise InputError(
            f"These scored images have no row in {where}: {listing(absent)}. Give the --test-table of "
            "the submissions' images."
        )
    scored = with_lesion_counts(rows).iloc[indices].reset_index(drop=True)  # Unscored lesions count too.
    unscored = sorted(set(rows["image_name"]) - set(scored["image_name"]))
    warning = (
        f"no submission scores {counted(len(unscored), 'image')} of {where}, so {_SUBMISSION} lacks them "
        f"too: {listing(unscored, 5)}."
    )
    return scored, [warning] if unscored else []
