"""The report's plots, each as a picture that a page can hold."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ciffnet.evaluation.controls import NAMES
from ciffnet.evaluation.metrics import Ranking
from ciffnet.runs.folder import Run

_CURVES = {"model": "C0", "no_context": "C1", "phase_1": "C2", "count_only": "grey"}


class Plot(NamedTuple):
    title: str
    svg: str  # in base 64


def _axes(across: str, up: str, height: float = 3.4) -> Axes:
    axes = Figure(figsize=(4.4, height), layout="constrained").subplots()
    axes.set(xlabel=across, ylabel=up)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _finish(axes: Axes, title: str) -> Plot:
    if axes.get_legend_handles_labels()[0]:
        axes.legend(frameon=False, fontsize="small")
    buffer = io.BytesIO()
    figure = axes.figure
    assert isinstance(figure, Figure)
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return Plot(title, base64.b64encode(buffer.getvalue()).decode())


def ranking_curves(labels: np.ndarray, scores: Mapping[str, np.ndarray]) -> list[Plot]:
    roc, precision = _axes("1 − specificity", "sensitivity"), _axes("sensitivity", "precision")
    for name in (name for name in _CURVES if name in scores):
        curve = Ranking(labels, scores[name]).curve()
        if curve is None:
            return []
        false, true = curve
        style: dict[str, Any] = {
            "color": _CURVES[name],
            "label": NAMES[name],
            "zorder": 2 + (name == "model"),
        }
        roc.plot(false / false[-1], true / true[-1], **style)
        found = np.flatnonzero(np.diff(true)) + 1
        share = true[found] / (true + false)[found]
        precision.step([0, *true[found] / true[-1]], [share[0], *share], where="pre", **style)
    roc.plot([0, 1], [0, 1], ":", color="lightgrey")
    precision.set_ylim(0, 1.05)
    return [_finish(roc, "ROC"), _finish(precision, "Precision and recall")]


def calibration(scores: Mapping[str, Any], risks: Mapping[str, Any] | None) -> Plot:
    axes, largest = _axes("mean, by tenth of the images", "share positive"), 0.0
    for name, figures in ("scores", scores), ("risks", risks):
        if figures:
            predicted, observed = ([one[key] for one in figures["bins"]] for key in ("predicted", "observed"))
            axes.plot(predicted, observed, "o-", label=name)
            largest = max(largest, *predicted, *observed)
    axes.plot(*[[0, largest]] * 2, ":", color="grey", label="calibrated")
    return _finish(axes, "Calibration")


def decision_curve(risks: Mapping[str, Any]) -> Plot:
    axes, curve = _axes("risk from which one acts", "net benefit"), risks["decision_curve"]
    for key, label, colour in ("model", "by the model's risk", "C0"), ("all", "on all lesions", "C1"):
        axes.plot([one["risk"] for one in curve], [one[key] for one in curve], color=colour, label=label)
    axes.axhline(0, color="grey", linestyle=":", label="on none")
    axes.set_ylim(-0.25 * risks["prevalence"], 1.1 * risks["prevalence"])
    return _finish(axes, "Decision curve: positives found per lesion, less false alarms at their cost")


def gains(controls: Mapping[str, Any]) -> Plot:
    axes = _axes("the model's gain in AUC within folds", "")
    shown = {
        name: one
        for name, one in controls.items()
        if name != one["gain_of"] and name in NAMES and one["gain_ci"]
    }
    for place, (name, one) in enumerate(shown.items()):
        colour = "C0" if name.startswith("no_context") else "grey"
        axes.plot(one["gain_ci"], [place] * 2, color=colour)
        axes.plot(one["gain"], place, "o", color=colour)
        axes.text(0.02, place - 0.2, NAMES[name], transform=axes.get_yaxis_transform(), fontsize="small")
    axes.axvline(0, color="lightgrey", zorder=0)
    axes.set(yticks=[], ylim=(len(shown) - 0.5, -0.7))
    axes.spines["left"].set_visible(False)
    return _finish(
        axes, "Gain over each control." + " The verdict rests on the blue ones." * ("no_context" in shown)
    )


def forest(models: Sequence[Mapping[str, Any]]) -> Plot:
    axes = _axes("gain in AUC within folds", "", height=max(0.8 + 0.4 * len(models), 2))
    for place, one in enumerate(models):
        axes.plot(one["gain_ci"] or [], [place] * len(one["gain_ci"] or []), color="C0")
        axes.plot(one["gain"] or 0, place, "o" if one["gain"] is not None else "", color="C0")
        axes.text(
            0.02,
            place - 0.2,
            one["name"],
            transform=axes.get_yaxis_transform(),
            fontsize="small",
            parse_math=False,
        )
    axes.axvline(0, color="lightgrey", zorder=0)
    axes.set(yticks=[], ylim=(len(models) - 0.5, -0.7))
    axes.spines["left"].set_visible(False)
    return _finish(axes, "Gain over the first model, with paired 95% intervals")


def context_sizes(sizes: Sequence[Mapping[str, Any]]) -> Plot:
    axes = _axes("most context images", "AUC")
    counts = [one["images"] for one in sizes]
    if bounded := bool(sizes[0]["auc_ci"]):
        axes.fill_between(counts, *np.transpose([one["auc_ci"] for one in sizes]), alpha=0.15)
    axes.plot(counts, [one["auc"] for one in sizes], "o-")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _finish(axes, "AUC by the amount of context" + ", with its 95% interval" * bounded)


def training(run: Run, phase: int) -> Plot:
    axes, validated = _axes("epoch", "loss"), False
    for fold in (fold for fold in run.folds if run.summary(fold, phase)):
        history = run.history(fold, phase)
        if "loss" in history:
            axes.plot(history["epoch"], history["loss"], ".-", color=f"C{fold}", label=f"fold {fold}")
        if "val_loss" in history:
            validated = True
            axes.plot(history["epoch"], history["val_loss"], "x--", color=f"C{fold}")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return _finish(
        axes, f"Phase {phase}: training loss" + " (solid) and validation loss (dashed)" * validated
    )
