"""The `evaluate` command."""

import json
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from ciffnet_support.terminal import note
from tfrecords_tools.command import DiagnosisFlags


def evaluate(
    run: Annotated[Path | None, Option(help="A run, judged on its out-of-fold predictions.")] = None,
    predictions: Annotated[Path | None, Option(help="Or a file of image names and scores.")] = None,
    table: Annotated[list[Path] | None, Option(help="The labels and patients of --predictions.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")] = False,
    report: Annotated[Path | None, Option(metavar="HTML", help="Write a self-contained report.")] = None,
    phase: Annotated[int | None, Option(help="The run's phase to judge.  [default: its last]")] = None,
    sensitivity: Annotated[float, Option(help="The sensitivity that the chosen threshold aims at.")] = 0.9,
    resamples: Annotated[int, Option(help="Resamples of the patients, for intervals.")] = 1000,
    seed: Annotated[int, Option(help="Seed of the resamples.")] = 0,
    records: Annotated[Path | None, Option(help="The run's records, for the gallery, if they moved.")] = None,
    positive: Annotated[
        Literal["melanoma", "malignant"] | None,
        Option(help="What counts as positive.  [default: the run's, or melanoma]"),
    ] = None,
    column: Annotated[
        list[str] | None,
        Option(metavar="ROLE=NAME", help="Name the file's score, or a table's column as for prepare."),
    ] = None,
    diagnosis: DiagnosisFlags = None,
    allow_missing: Annotated[
        bool, Option("--allow-missing", help="Leave out the table's rows that --predictions lacks.")
    ] = False,
) -> None:
    """Measure a run or a file of scores, with intervals, and say whether context helps."""
    from ciffnet.reporting import job, tables
    from tfrecords_tools.table import parse_columns, parse_diagnoses

    result = job.evaluate(
        run,
        predictions=predictions,
        table=table or [],
        report=report,
        phase=phase,
        sensitivity=sensitivity,
        resamples=resamples,
        seed=seed,
        records=records,
        positive=positive,
        columns=parse_columns(column or []),
        diagnoses=parse_diagnoses(diagnosis or []),
        allow_missing=allow_missing,
    )
    if as_json:
        print(json.dumps(result, indent=2, allow_nan=False))
    else:
        tables.show(result)
    if report:
        note(f"The report is {report}.")
