"""Prints the commands' results."""

from collections.abc import Mapping

import pandas as pd

from ciffnet.evaluation.calibration import Calibration
from ciffnet.evaluation.formatting import decimals_for
from ciffnet.evaluation.metrics import fold_aucs
from ciffnet.evaluation.notes import OPTIMISTIC, about_control
from ciffnet.evaluation.operating_point import describe_calibration
from ciffnet.reporting import tables
from ciffnet.reporting.tables import Result
from ciffnet.runs.controls import lack_of_control
from ciffnet.runs.folder import Run
from ciffnet.runs.results import dice_of, models_of
from tfrecords_tools._support.terminal import is_brief, say, show_table


def show_evaluation(result: Result) -> None:
    """Print the result of `evaluate`: the answer first, then its notes, and then the tables."""
    say(tables.headline(result))
    if "verdict" in result:
        say(result["verdict"]["sentence"])
    say()
    for note in result["notes"]:
        say(note)
    if result.get("operating_point") and not is_brief():
        say(describe_calibration(Calibration(**result["operating_point"])))
    for name, table in tables.evaluation_tables(result).items():
        if name == "controls" or not is_brief():
            show_table(*table)


def show_comparison(result: Result) -> None:
    """Print the result of `compare`."""
    for table in tables.comparison_tables(result):
        show_table(*table)
    say("\n".join(result["notes"]))


def show_blend(result: Result) -> None:
    """Print the result of `blend`."""
    weights = [[name, f"{weight:+.3f}"] for name, weight in result["weights"].items()]
    show_table(["model", "weight"], weights, "Log-odds per standard deviation of the model's normal score")
    show_table(*tables.gains_table(result["blends"], "Each fitted on the other folds"))
    say("\n".join(result["notes"]))


def show_out_of_fold(models: Mapping[str, pd.DataFrame], title: str) -> None:
    """Print the AUCs of several models, from their predictions as a run stores them."""
    if models:
        digits = min(decimals_for(int(frame["label"].sum()), len(frame)) for frame in models.values())
        aucs = {name: fold_aucs(frame) for name, frame in models.items()}
        show_table(*tables.auc_table(aucs, digits, title))


def show_run(run: Run) -> None:
    """Print the out-of-fold figures of a run's phases, control and baselines, as `train` does at its end."""
    show_out_of_fold(models_of(run), f"Out-of-fold AUC of {run.path}")
    if dice := dice_of(run):
        show_table(*tables.dice_table(dice))
    if run.config.monitor == "fold":
        say(OPTIMISTIC)
    if run.control.exists() and run.has_scores():
        lack = lack_of_control(run, run.trained())
        if lack and lack.is_unequal:
            say(about_control(lack))
