"""The `baselines` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tfrecords_tools._support.errors import InputError, counted
from tfrecords_tools._support.terminal import say, show_table

if TYPE_CHECKING:
    import pandas as pd


def baselines(
    run: Annotated[
        Path | None, Option(help="Use this run's folds and data, and add the baselines to its results.")
    ] = None,
    records: Annotated[Path | None, Option(help="Or use these records' folds.")] = None,
    ph2: Annotated[
        Path | None, Option(help="Or rebuild the MIL paper's tables from this PH2 folder.")
    ] = None,
    out: Annotated[Path | None, Option(help="The folder to write, for --records or --ph2.")] = None,
    extra: Annotated[
        list[Path] | None, Option(metavar="RECORDS", help="More records to train on.  [default: the run's]")
    ] = None,
    backbone: Annotated[
        str | None, Option(help="Describe regions by this backbone's features, instead of their colours.")
    ] = None,
    depths: Annotated[int, Option(help="Concatenate the feature maps of this many layers.")] = 1,
    repeats: Annotated[int | None, Option(help="Repeats of PH2's 10-fold split.  [default: 3]")] = None,
    seed: Annotated[int, Option(help="Seed of the splits.")] = 0,
) -> None:
    """Fit DC-SMIL, MIL-RL and the SVM baselines.

    \b
    Example:
      ciffnet baselines --run runs/first
    """
    from ciffnet.baselines import on_folds, ph2_tables
    from ciffnet.reporting.terminal import show_out_of_fold, show_run
    from ciffnet.runs.folder import Run

    if ph2:
        if run or records or extra or not out:
            raise InputError("--ph2 needs --out, and goes with none of --run, --records and --extra.")
        repeats = ph2_tables.REPEATS if repeats is None else repeats
        frame = ph2_tables.ph2_baselines(
            ph2, out, backbone=backbone, depths=depths, repeats=repeats, seed=seed
        )
        _show_ph2(frame, out)
        return
    if repeats is not None:
        raise InputError("--repeats goes with --ph2 alone: runs and records have fixed folds. Leave it out.")
    predictions = on_folds.baselines(
        run, records=records, out=out, extra=extra, backbone=backbone, depths=depths, seed=seed
    )
    if run:
        show_run(Run(run))
    else:
        show_out_of_fold(predictions, "Out-of-fold AUC")


def _show_ph2(results: "pd.DataFrame", out: Path) -> None:
    from ciffnet.baselines import ph2_tables

    for table in ph2_tables.as_tables(results):
        show_table(*table)
    if collapsed := int(results["collapsed_fits"].sum()):
        say(f"MIL-RL collapsed to w = 0 in {counted(collapsed, 'fit')}, and used the best other hyperplane.")
    say(f"The tables, what their protocols mean, and a plot of the regions are in {out}.")
