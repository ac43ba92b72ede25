"""The `evaluate` command."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ciffnet.cli import flags
from tfrecords_tools._support.messages import logger
from tfrecords_tools.command import DiagnosisFlags


def evaluate(
    runs: Annotated[
        list[Path] | None,
        Argument(metavar="RUN", help="A run, or several that differ in seed alone.", show_default=False),
    ] = None,
    run: flags.Runs = None,
    predictions: Annotated[Path | None, Option(help="Or a file of image names and scores.")] = None,
    table: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="The labels and patients of --predictions, or the columns of --by."),
    ] = None,
    by: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Give results by a kept column, or one of --table.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Write tables and figures for publication.")
    ] = None,
    full: Annotated[bool, Option("--full", help="Print every table, and not only the AUC by fold.")] = False,
    as_json: flags.Json = False,
    report: Annotated[Path | None, Option(metavar="HTML", help="Write a self-contained report.")] = None,
    phase: Annotated[int | None, Option(help="The run's phase to judge.  [default: its last]")] = None,
    sensitivity: flags.Sensitivity = None,
    resamples: Annotated[int, Option(help="Resamples of the patients, for intervals.")] = 1000,
    seed: Annotated[int, Option(help="Seed of the resamples.")] = 0,
    records: Annotated[Path | None, Option(help="The run's records, for --gallery, if they moved.")] = None,
    positive: flags.Positive = None,
    column: flags.ScoreColumns = None,
    diagnosis: DiagnosisFlags = None,
    allow_missing: flags.AllowMissing = False,
    test: Annotated[Path | None, Option(help="Judge the run on these other labelled records.")] = None,
    prevalence: flags.Prevalence = None,
    gallery: Annotated[
        bool, Option("--gallery", help="Add images, with their names and patient ids, to --report.")
    ] = False,
    heat_maps: flags.HeatMaps = False,
    plugin: flags.Plugins = None,
) -> None:
    """Measure a run or a file of scores, with intervals, and say whether context helps.

    \b
    Example:
      ciffnet evaluate runs/first --report report.html
    """
    flags.import_plugins(plugin)
    from ciffnet.evaluate import evaluate
    from ciffnet.reporting.terminal import show_evaluation

    result = evaluate(
        flags.all_runs(run, runs),
        predictions=predictions,
        report=report,
        phase=phase,
        sensitivity=sensitivity,
        resamples=resamples,
        seed=seed,
        records=records,
        test=test,
        prevalence=prevalence,
        by=by or [],
        out=out,
        gallery=gallery,
        heat_maps=heat_maps,
        **flags.score_file_options(table, positive, column, diagnosis, allow_missing),
    )
    if as_json:
        print(json.dumps(result, indent=2, allow_nan=False))
    else:
        show_evaluation(result, full, by or ())
    if out:
        logger.info(f"The tables, figures and provenance are in {out}.")
    if report:
        logger.info(f"The report is {report}.")
