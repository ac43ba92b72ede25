"""`evaluate`: measures a run, its seeds or a file of scores, with intervals and controls."""

if __name__ == "__main__":  # This comes before the imports, so that `--help` is quick.
    from ciffnet.cli import run_alone

    run_alone("evaluate")

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, get_args

from ciffnet.evaluation import results, score_files, subgroups, sweeps
from ciffnet.evaluation.operating_point import check_sensitivity_and_prevalence
from ciffnet.evaluation.results import Options
from ciffnet.inference.external_validation import score_external
from ciffnet.reporting.pages import page_output
from ciffnet.reporting.paper import paper_folder, write_paper
from ciffnet.runs.folder import Run
from tfrecords_tools._support.arguments import as_names
from tfrecords_tools._support.errors import InputError
from tfrecords_tools._support.files import PathLike, as_paths
from tfrecords_tools._support.outputs import guard_outputs
from tfrecords_tools.labels import Positive
from tfrecords_tools.records import Records
from tfrecords_tools.tables.files import Scores, Tables, as_sources

_MOST_RESAMPLES = 100_000


def evaluate(
    run: PathLike | Sequence[PathLike] | None = None,
    *,
    predictions: Scores | None = None,
    table: Tables = (),
    report: PathLike | None = None,
    phase: int | None = None,
    sensitivity: float | None = None,
    resamples: int = 1000,
    seed: int = 0,
    records: PathLike | None = None,
    positive: Positive | None = None,
    columns: Mapping[str, str] | None = None,
    diagnoses: Mapping[str, str] | None = None,
    allow_missing: bool = False,
    test: PathLike | None = None,
    prevalence: float | None = None,
    by: str | Sequence[str] = (),
    out: PathLike | None = None,
    gallery: bool = False,
    heat_maps: bool = False,
) -> dict[str, Any]:
    """Measure a run or a file of scores, with intervals, and say whether patient context helps.

    Args:
        run: A run's folder, or several runs that differ in seed alone.
        predictions: Instead of a run, a file of image names and scores.
        table: The labels and patients of `predictions`, unless that holds its own. Or a table
            that has the columns of `by`.
        report: Where to write a self-contained HTML report.
        phase: The run's phase to evaluate. The default is its last.
        sensitivity: The sensitivity at which the threshold aims. The default is the run's, or 0.9.
        resamples: How many resamples of the patients the intervals rest on.
        seed: The seed of the resamples.
        records: The run's records, for the gallery, if they have moved.
        positive: What counts as positive, "melanoma" or "malignant". The default is the run's, or melanoma.
        columns: The headings of columns by their role, such as `{"score": "pred"}`.
        diagnoses: What the table's own words for diagnoses mean, as in `prepare`.
        allow_missing: Whether to leave out the images that lack a score, instead of refusing them.
        test: Other labelled records on which to evaluate the run, instead of out of fold.
        prevalence: The prevalence for which the risks on `test` are calibrated. The default is the run's.
        by: Columns to give results by, besides sex, age, site and lesion count.
        out: A folder for a paper's tables, figures and provenance.
        gallery: Whether the report shows images, with their names and patient ids.
        heat_maps: Whether the report has a gallery with heat maps.

    Returns:
        The figures, as `ciffnet evaluate --json` prints them. docs/reference.md lists the keys.

    Example:
        ```python
        result = api.evaluate("runs/b0", report="report.html")
        print(result["auc"], result["auc_ci"], result["verdict"]["sentence"])
        ```
    """
    runs, tables, by = as_paths(run), as_sources(table, "table"), as_names(by, "by")
    files = as_sources(predictions, "predictions")
    if bool(runs) == bool(files):
        raise InputError("Give either --run, or a file of scores as --predictions.")
    if len(files) > 1:
        raise InputError(f"`predictions` has {len(files):,} tables or models. Give one at a time.")
    if runs and tables and not by:
        raise InputError("A run has its own labels, so --table has a use only with --by. Leave it out.")
    check_sensitivity_and_prevalence(sensitivity, prevalence)
    if not (100 <= resamples <= _MOST_RESAMPLES and seed >= 0):
        raise InputError(f"--resamples must be from 100 to {_MOST_RESAMPLES}, and --seed 0 or more.")
    if positive not in (None, *get_args(Positive)):
        raise InputError(f"--positive must be {' or '.join(get_args(Positive))}, not {positive!r}.")
    if not runs:
        _refuse_without("--run", {"--phase": phase, "--records": records, "--test": test})
    if (gallery or heat_maps) and not (runs and report):
        flag = "--heat-maps" if heat_maps else "--gallery"
        raise InputError(f"{flag} adds to a run's --report. Give those, or leave it out.")
    if not test:
        _refuse_without("--test", {"--prevalence": prevalence})
    if not files:
        for_files = {
            "--column": not tables and columns,
            "--diagnosis": diagnoses,
            "--allow-missing": allow_missing,
        }
        _refuse_without("--predictions", {flag: value for flag, value in for_files.items() if value})
    page, inputs = {"--report": page_output(report)}, [one.path for one in (*files, *tables)]
    if out:
        paper_folder(Path(out)).guard(inputs, page)
    else:
        guard_outputs(files=page, inputs=inputs)

    options = Options(sensitivity, prevalence, resamples, seed)
    if runs:
        opened = [Run(path) for path in runs]
        sweeps.require_seeds(opened, phase)
        _check_run(opened[0], positive, records)
        tested = Records(test) if test else None
        cells = subgroups.read_columns(opened[0] if tested is None else tested, by, tables, columns)
        score_test = None if tested is None else partial(score_external, records=tested)
        evaluation = results.of_runs(opened, phase, cells, options, score_test)
    else:
        labels = score_files.read_labels(tables, files[0], positive or "melanoma", columns, diagnoses, by)
        file = score_files.from_file(files[0], labels, allow_missing)
        evaluation = results.of_file(files[0].file_name, file, labels.cells, options)
    if out:
        write_paper(evaluation, options, [*files, *tables], Path(out))
    if report:
        from ciffnet.reporting.report import write_report  # Matplotlib is slow to import.

        write_report(evaluation, records, gallery or heat_maps, heat_maps, Path(report))
    return evaluation.result


def _refuse_without(partner: str, flags: Mapping[str, object]) -> None:
    """Refuse any of these flags that has a value, since the `partner` that it needs was not given."""
    for flag, value in flags.items():
        if value is not None:
            raise InputError(f"{flag} has a use only with {partner}. Leave it out.")


def _check_run(run: Run, positive: Positive | None, records: PathLike | None) -> None:
    """Refuse a `--positive` or `--records` that is not the run's own."""
    stored = run.description.records
    if positive not in (None, stored.positive):
        raise InputError(
            f"--positive {positive}: {run.path} holds labels of --positive {stored.positive}. Leave the flag "
            f"out, or train a new run on records that were prepared with --positive {positive}."
        )
    if records is not None:
        run.find(stored, records)
