"""The `blend` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ciffnet.cli import flags
from tfrecords_tools._support.terminal import say
from tfrecords_tools.command import DiagnosisFlags


def blend(
    out: Annotated[Path, Option(help="The folder to write.")],
    runs: flags.ListedRuns = None,
    run: flags.Runs = None,
    predictions: flags.ScoreFiles = None,
    table: flags.LabelTables = None,
    no_metadata: Annotated[bool, Option("--no-metadata", help="Blend the scores alone.")] = False,
    submission: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Test scores, once for each --predictions, in the same order."),
    ] = None,
    test_table: Annotated[Path | None, Option(help="The test images' patients and metadata.")] = None,
    test_records: Annotated[Path | None, Option(help="Test records, which each --run scores.")] = None,
    positive: flags.Positive = None,
    column: flags.ScoreColumns = None,
    diagnosis: DiagnosisFlags = None,
    allow_missing: flags.AllowMissing = False,
    plugin: flags.Plugins = None,
) -> None:
    """Combine several models' scores, cross-validate the blend, and write a submission.

    \b
    Example:
      ciffnet blend runs/first runs/second --test-records records/test --out blend
    """
    flags.import_plugins(plugin)
    from ciffnet import api
    from ciffnet.reporting.terminal import show_blend

    result = api.blend(
        flags.all_runs(run, runs),
        predictions=predictions or [],
        out=out,
        no_metadata=no_metadata,
        submission=submission or [],
        test_table=test_table,
        test_records=test_records,
        **flags.score_file_options(table, positive, column, diagnosis, allow_missing),
    )
    show_blend(result)
    files = "oof.csv and submission.csv" if submission or test_records else "oof.csv"
    say(f"Wrote the last row's blend as {files} in the folder {out}.")
