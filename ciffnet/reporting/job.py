"""`evaluate`: every figure about a run, its seeds or a file of scores, as plain data."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from ciffnet.evaluation.risk import check_shares
from ciffnet.reporting import measuring, own_groups
from ciffnet.reporting.pages import page_output
from ciffnet.reporting.paper import files as paper_files
from ciffnet.runs import score_files, sweeps
from ciffnet.runs.folder import Run
from tfrecords_tools._support.errors import InputError
from tfrecords_tools._support.files import PathLike, as_paths
from tfrecords_tools._support.outputs import guard_outputs
from tfrecords_tools.labels import Positive
from tfrecords_tools.records import Records
from tfrecords_tools.table import as_names

_MOST_RESAMPLES = 100_000


def evaluate(
    run: PathLike | Sequence[PathLike] | None = None,
    *,
    predictions: PathLike | None = None,
    table: PathLike | Sequence[PathLike] = (),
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
    """Return what `ciffnet evaluate --json` prints. The arguments are its flags."""
    runs, tables, by = as_paths(run), as_paths(table), as_names(by, "by")
    if bool(runs) == bool(predictions) or (predictions and not tables):
        raise InputError("Give either --run, or --predictions with the --table that has their labels.")
    if runs and tables and not by:
        raise InputError("A run has its own labels, so --table has a use only with --by. Leave it out.")
    check_shares(sensitivity, prevalence)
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
    if not predictions:
        for_files = {
            "--column": not tables and columns,
            "--diagnosis": diagnoses,
            "--allow-missing": allow_missing,
        }
        _refuse_without("--predictions", {flag: value for flag, value in for_files.items() if value})
    page, inputs = {"--report": page_output(report)}, [predictions, *tables]
    if out:
        paper_files.folder(Path(out)).guard(inputs, page)
    else:
        guard_outputs(files=page, inputs=inputs)

    options = measuring.Options(sensitivity, prevalence, resamples, seed)
    if runs:
        opened = [Run(path) for path in runs]
        sweeps.require_seeds(opened, phase)
        _check_run(opened[0], positive, records)
        tested = Records(test) if test else None
        cells = own_groups.cells_of(opened[0] if tested is None else tested, by, tables, columns)
        evaluation = measuring.of_runs(opened, phase, tested, cells, options)
    else:
        path = Path(predictions or "")
        positive = positive or "melanoma"
        file = score_files.from_file(path, tables, positive, columns, allow_missing, diagnoses, by)
        evaluation = measuring.of_file(path.name, file, options)
    if out:
        paper_files.write(evaluation, options, [*as_paths(predictions), *tables], Path(out))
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
    stored = run.description.records
    if positive not in (None, stored.positive):
        raise InputError(
            f"--positive {positive}: {run.path} holds labels of --positive {stored.positive}. Leave the flag "
            f"out, or train a new run on records that were prepared with --positive {positive}."
        )
    if records is not None:
        run.find(stored, records)
