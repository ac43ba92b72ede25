"""`compare`: measures any number of models on the same images."""

if __name__ == "__main__":  # This comes before the imports, so that `--help` is quick.
    from ciffnet.cli import run_alone

    run_alone("compare")

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ciffnet.evaluation.comparison import compare_models
from ciffnet.evaluation.model_scores import read_models
from ciffnet.reporting.pages import page_output
from ciffnet.reporting.report import write_comparison
from ciffnet.runs import folder
from tfrecords_tools._support.files import PathLike, as_paths
from tfrecords_tools._support.messages import warn
from tfrecords_tools._support.outputs import guard_outputs
from tfrecords_tools.labels import Positive
from tfrecords_tools.tables.files import Scores, Tables, as_sources


def compare(
    run: PathLike | Sequence[PathLike] = (),
    *,
    predictions: Scores = (),
    table: Tables = (),
    report: PathLike | None = None,
    positive: Positive | None = None,
    columns: Mapping[str, str] | None = None,
    diagnoses: Mapping[str, str] | None = None,
    allow_missing: bool = False,
) -> dict[str, Any]:
    """Measure runs and files of scores on the same images, each with its gain over the first.

    Args:
        run: Runs' folders. Each is measured at its last phase.
        predictions: Scores of out-of-fold scores, or a dict of them by the models' names.
        table: The labels and patients of `predictions`, unless those hold their own.
        report: Where to write an HTML page with a forest plot.
        positive: What counts as positive, "melanoma" or "malignant". The default is the run's, or melanoma.
        columns: The headings of columns by their role, such as `{"score": "pred"}`.
        diagnoses: What the table's own words for diagnoses mean, as in `prepare`.
        allow_missing: Whether to leave out the images that lack a score, instead of refusing them.

    Returns:
        What `ciffnet compare --json` prints. `models` has each model's AUCs and gain, and `recipes` has the
        same with the runs that differ in seed alone counted as one.

    Example:
        ```python
        result = api.compare(["runs/b0", "runs/b3"])
        print(result["models"][1]["gain"], result["models"][1]["gain_ci"])
        ```
    """
    runs, files, tables = as_paths(run), as_sources(predictions, "predictions"), as_sources(table, "table")
    guard_outputs(
        files={"--report": page_output(report)}, inputs=[*runs, *(one.path for one in files + tables)]
    )
    models = read_models(_with_scores(runs), files, tables, positive, columns, diagnoses, allow_missing)
    result = compare_models(models)
    if report:
        write_comparison(result, models.rows, Path(report))
    return result


def _with_scores(paths: Sequence[Path]) -> list[Path]:
    """Keep the runs that have scores. A pattern such as runs/* also finds other files and unfinished runs."""
    found = []
    for path in paths:
        if path.exists() and not (path / folder.DESCRIPTION).exists():
            warn(f"{path} is left out, since it is not a run. A file of scores needs --predictions.")
        elif not folder.Run(path).has_scores():
            warn(f"{path} is left out, since it has no scores yet.")
        else:
            found.append(path)
    return found
