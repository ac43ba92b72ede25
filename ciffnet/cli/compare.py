"""The `compare` command."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from ciffnet.cli import flags
from tfrecords_tools._support.messages import logger
from tfrecords_tools.command import DiagnosisFlags


def compare(
    runs: flags.ListedRuns = None,
    run: flags.Runs = None,
    predictions: flags.ScoreFiles = None,
    table: flags.LabelTables = None,
    as_json: flags.Json = False,
    report: Annotated[Path | None, Option(metavar="HTML", help="Write a page with a forest plot.")] = None,
    positive: flags.Positive = None,
    column: flags.ScoreColumns = None,
    diagnosis: DiagnosisFlags = None,
    allow_missing: flags.AllowMissing = False,
) -> None:
    """Measure runs and files of scores on the same images, each with its gain over the first.

    Runs that differ in seed alone are also reported as a group, by their mean.

    \b
    Example:
      ciffnet compare runs/first runs/second
    """
    from ciffnet.compare import compare
    from ciffnet.reporting.terminal import show_comparison

    options = flags.score_file_options(table, positive, column, diagnosis, allow_missing)
    result = compare(flags.all_runs(run, runs), predictions=predictions or [], report=report, **options)
    if as_json:
        print(json.dumps(result, indent=2, allow_nan=False))
    else:
        show_comparison(result)
    if report:
        logger.info(f"The report is {report}.")
