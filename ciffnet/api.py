"""The commands as functions. Each takes its command's flags as arguments; see docs/reference.md."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ciffnet.baselines.on_folds import baselines
from ciffnet.baselines.ph2_tables import ph2_baselines
from ciffnet.blending import job as blending
from ciffnet.inference import prediction
from ciffnet.inference.saved_model import export, load
from ciffnet.reporting import comparing
from ciffnet.reporting import job as reporting
from ciffnet.runs.members import read_members
from ciffnet.runs.score_files import read_submission
from ciffnet.training.job import train
from ciffnet_support.errors import InputError, RunError
from ciffnet_support.outputs import guard_outputs
from ciffnet_support.paths import PathLike, as_paths
from tfrecords_tools import preparation
from tfrecords_tools.delimited import column_key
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
predict = takes_data(prediction.predict)
model_inputs = takes_data(prediction.model_inputs)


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
