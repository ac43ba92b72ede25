"""`evaluate`: every figure about a run or a file of scores, as plain data."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from ciffnet.evaluation.risk import check_shares
from ciffnet.reporting import measuring
from ciffnet.runs import score_files
from ciffnet.runs.folder import Run
from ciffnet_support.errors import InputError
from ciffnet_support.outputs import guard_outputs
from ciffnet_support.paths import PathLike, as_paths
from tfrecords_tools.labels import Positive

_MOST_RESAMPLES = 100_000


def evaluate(
    run: PathLike | None = None,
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
) -> dict[str, Any]:
    """Return what `ciffnet evaluate --json` prints. The arguments are its flags."""
    tables = as_paths(table)
    if (run is None) == (predictions is None) or bool(predictions) != bool(tables):
        raise InputError("Give either --run, or --predictions with the --table that has their labels.")
    check_shares(sensitivity, prevalence)
    if not (100 <= resamples <= _MOST_RESAMPLES and seed >= 0):
        raise InputError(f"--resamples must be from 100 to {_MOST_RESAMPLES}, and --seed 0 or more.")
    if positive not in (None, *get_args(Positive)):
        raise InputError(f"--positive must be {' or '.join(get_args(Positive))}, not {positive!r}.")
    if not run:
        _refuse_without("--run", {"--phase": phase, "--records": records, "--test": test})
    if not test:
        _refuse_without("--test", {"--prevalence": prevalence})
    if not predictions:
        for_files = {"--column": columns, "--diagnosis": diagnoses, "--allow-missing": allow_missing}
        _refuse_without("--predictions", {flag: value for flag, value in for_files.items() if value})
    guard_outputs(files={"--report": report}, inputs=[run, records, test, predictions, *tables])

    options = measuring.Options(sensitivity, prevalence, resamples, seed)
    if run is not None:
        opened = Run(run)
        _check_run(opened, positive, records)
        evaluation = measuring.of_run(opened, phase, test, options)
    else:
        path = Path(predictions or "")
        file = score_files.from_file(path, tables, positive or "melanoma", columns, allow_missing, diagnoses)
        evaluation = measuring.of_file(path.name, file, options)
    if report:
        from ciffnet.reporting.report import write_report  # Matplotlib is slow to import.

        write_report(evaluation, records, Path(report))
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
