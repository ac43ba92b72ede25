"""Prints the commands' results."""

from collections.abc import Collection, Mapping, Sequence

import pandas as pd

from ciffnet.evaluation.calibration import Calibration
from ciffnet.evaluation.formatting import decimals_for
from ciffnet.evaluation.metrics import fold_aucs
from ciffnet.evaluation.notes import OPTIMISTIC, about_control, about_details
from ciffnet.evaluation.operating_point import describe_calibration
from ciffnet.reporting import tables
from ciffnet.reporting.ablation import ablation_tables
from ciffnet.reporting.tables import Result
from ciffnet.runs.controls import lack_of_control
from ciffnet.runs.folder import Run
from ciffnet.runs.results import dice_of, models_of, repeated_models
from tfrecords_tools._support.terminal import say, show_table


def show_evaluation(result: Result, full: bool, by: Sequence[str] = ()) -> None:
    """Print the answer of `evaluate`, the AUC by fold, and the notes.

    Args:
        result: What `evaluate` returned.
        full: Whether to print all the other tables too.
        by: The columns for which the user asked. Their table is always printed.
    """
    say(tables.headline(result))
    if "verdict" in result:
        say(result["verdict"]["sentence"])
    found, notes = tables.evaluation_tables(result), result["notes"]
    first = ["models" if "models" in found else "measures", "seeds", *(["breakdown"] if by else [])]
    for name in dict.fromkeys([*first, *(found if full else ())]):
        if name in found:
            show_table(*found[name])
    if not full:
        notes = [note for note in notes if note not in about_details(result)]
        notes.append("--full prints all the tables, such as those of thresholds and calibration.")
    elif result.get("operating_point"):
        notes = [*notes, describe_calibration(Calibration(**result["operating_point"]))]
    say("\n".join(notes))


def show_ablation(result: Result) -> None:
    """Print the result of `ablate`."""
    for table in ablation_tables(result):
        show_table(*table)
    say("\n".join(result["notes"]))


def show_comparison(result: Result) -> None:
    """Print the result of `compare`."""
    for table in tables.comparison_tables(result):
        show_table(*table)
    say("\n".join(result["notes"]))


def show_blend(result: Result) -> None:
    """Print the result of `blend`."""
    weights = [[name, f"{weight:+.3f}"] for name, weight in result["weights"].items()]
    show_table(
        ["model", "weight"], weights, "Each model's weight in the blend, in log-odds per standard deviation"
    )
    show_table(*tables.gains_table(result["blends"], "The cross-validated result of each blend"))
    say("\n".join(result["notes"]))


def show_out_of_fold(models: Mapping[str, pd.DataFrame], title: str, repeated: Collection[str] = ()) -> None:
    """Print the AUCs of several models, from their predictions as a run stores them."""
    if models:
        digits = min(decimals_for(int(frame["label"].sum()), len(frame)) for frame in models.values())
        aucs = {name: fold_aucs(frame) for name, frame in models.items()}
        show_table(*tables.auc_table(aucs, repeated, digits, title))


def show_run(run: Run) -> None:
    """Print the out-of-fold figures of a run's phases, control and baselines, as `train` does at its end."""
    show_out_of_fold(models_of(run), f"Out-of-fold AUC of {run.path}", repeated_models(run))
    if dice := dice_of(run):
        show_table(*tables.dice_table(dice))
    if run.config.monitor == "fold":
        say(OPTIMISTIC)
    if run.control.exists() and run.has_scores():
        lack = lack_of_control(run, run.trained())
        if lack and lack.is_unequal:
            say(about_control(lack))
