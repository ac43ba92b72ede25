"""The plots, which the HTML pages embed and `evaluate --out` writes as files."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from ciffnet.evaluation.controls import NAMES, TO_BEAT
from ciffnet.evaluation.formatting import bounded
from ciffnet.evaluation.intervals import Interval, share_interval
from ciffnet.evaluation.metrics import mean_curve
from ciffnet.runs.folder import Run

# The lines differ in more than colour, for print.
_CURVES = {"model": "C0-", "no_context": "C1--", "phase_1": "C2-.", "count_only": "C7:"}


class Plot(NamedTuple):
    title: str
    figure: Figure

    @property
    def svg(self) -> str:
        """The plot as an SVG file, in base 64."""
        buffer = io.BytesIO()
        self.figure.savefig(buffer, format="svg", metadata={"Date": None})
        return base64.b64encode(buffer.getvalue()).decode()


def _axes(xlabel: str, ylabel: str, height: float = 3.4) -> Axes:
    axes = Figure(figsize=(4.4, height), layout="constrained").subplots()
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _finish(axes: Axes, title: str, **legend: Any) -> Plot:
    if axes.get_legend_handles_labels()[0]:
        axes.legend(frameon=False, fontsize="small", **legend)
    figure = axes.figure
    assert isinstance(figure, Figure)
    return Plot(title, figure)


def ranking_curves(
    labels: ArrayLike, scores: Mapping[str, np.ndarray], figures: Mapping[str, Any]
) -> list[Plot]:
    """The ROC and precision-recall curves, or neither if the labels are of one class."""
    roc = _axes("1 − specificity", "sensitivity")
    precision_recall = _axes("sensitivity", "precision")
    for name, line in _CURVES.items():
        if name not in scores:
            continue
        curve = mean_curve(labels, scores[name])
        if curve is None:
            return []
        false, true = curve
        order = 3 if name == "model" else 2
        label = f"{NAMES[name]}\nAUC {bounded(figures[name])}"
        roc.plot(false / false[-1], true / true[-1], line, label=label, zorder=order)
        steps = np.flatnonzero(np.diff(true)) + 1  # the points at which another positive is found
        recall = true[steps] / true[-1]
        precision = true[steps] / (true + false)[steps]
        points = [0, *recall], [precision[0], *precision]
        precision_recall.step(*points, line, where="pre", label=NAMES[name], zorder=order)
    roc.plot([0, 1], [0, 1], color="0.9", zorder=1)
    precision_recall.set_ylim(0, 1.05)
    return [_finish(roc, "ROC", loc="lower right"), _finish(precision_recall, "Precision and recall")]


def calibration_of_risks(risks: Mapping[str, Any]) -> Plot:
    axes = _axes("mean predicted risk, by decile", "observed proportion")
    predicted, observed = ([one[key] for one in risks["bins"]] for key in ("predicted", "observed"))
    low, high = np.transpose(
        [share_interval(one["observed"], 0, one["images"], "share") for one in risks["bins"]]
    )
    line = f"intercept {bounded(risks, 'calibration_intercept')}\nslope {bounded(risks, 'calibration_slope')}"
    axes.vlines(predicted, low, high, alpha=0.4)
    axes.plot(predicted, observed, "o-", label=line)
    largest = max(*predicted, *observed)
    axes.plot([0, largest], [0, largest], ":", color="grey", label="calibrated")
    axes.set_ylim(top=1.25 * max(largest, *high))  # The legend needs room above the intervals.
    return _finish(axes, "Calibration of the risks, with binomial 95% intervals", loc="upper left")


def calibration_of_scores(scores: Mapping[str, Any]) -> Plot:
    axes = _axes("mean score, by decile", "observed proportion")
    predicted, observed = ([one[key] for one in scores["bins"]] for key in ("predicted", "observed"))
    axes.plot(predicted, observed, "o-", label="the scores")
    largest = max(*predicted, *observed)
    axes.plot([0, largest], [0, largest], ":", color="grey", label="calibrated")
    return _finish(axes, "Calibration of the raw scores")


def decision_curve(risks: Mapping[str, Any]) -> Plot:
    axes = _axes("threshold probability", "net benefit")
    curve = risks["decision_curve"]
    thresholds = [one["risk"] for one in curve]
    axes.plot(thresholds, [one["model"] for one in curve], color="C0", label="the model")
    axes.plot(thresholds, [one["all"] for one in curve], color="C1", linestyle="--", label="treat all")
    axes.axhline(0, color="grey", linestyle=":", label="treat none")
    axes.xaxis.set_major_locator(MaxNLocator(nbins=5, steps=[1, 2, 5, 10]))
    axes.set_ylim(-0.25 * risks["prevalence"], 1.1 * risks["prevalence"])
    return _finish(axes, "Decision curve")


class _Gain(NamedTuple):
    name: str
    value: float | None
    bounds: Interval
    colour: str


def _forest(axes: Axes, gains: Sequence[_Gain], title: str) -> Plot:
    """A forest plot: from the top down, each gain as a dot on its interval, under its name."""
    for index, gain in enumerate(gains):
        if gain.bounds:
            axes.plot(gain.bounds, [index, index], color=gain.colour)
        if gain.value is None:
            axes.plot(0, index)  # This draws nothing, but keeps 0 inside the axis if no gain is defined.
        else:
            axes.plot(gain.value, index, "o", color=gain.colour)
        # A name can be a user's file name, in which dollar signs are not mathematics.
        transform = axes.get_yaxis_transform()
        axes.text(0.02, index - 0.2, gain.name, transform=transform, fontsize="small", parse_math=False)
    axes.axvline(0, color="lightgrey", zorder=0)
    # Small gains have long labels, of which the plot's width holds only a few.
    axes.xaxis.set_major_locator(MaxNLocator(nbins=4, steps=[1, 2, 5, 10], min_n_ticks=3))
    axes.set(yticks=[], ylim=(len(gains) - 0.5, -0.7))
    axes.spines["left"].set_visible(False)
    return _finish(axes, title)


def gains_over_controls(controls: Mapping[str, Any]) -> Plot:
    gains = {}
    for name, one in controls.items():
        is_control = name in NAMES and name != one["gain_of"]
        if is_control and one["gain_ci"]:
            colour = "C0" if name in TO_BEAT and "no_context" in controls else "grey"
            gains[name] = _Gain(NAMES[name], one["gain"], one["gain_ci"], colour)
    title = "Gain over each control."
    if "no_context" in gains:
        title += " The verdict rests on the blue ones."
    return _forest(_axes("the model's gain in AUC within folds", ""), list(gains.values()), title)


def gains_over_first(models: Sequence[Mapping[str, Any]]) -> Plot:
    axes = _axes("gain in AUC within folds", "", height=max(0.8 + 0.4 * len(models), 2))
    gains = [_Gain(one["name"], one["gain"], one["gain_ci"], "C0") for one in models]
    return _forest(axes, gains, "Gain over the first model, with paired 95% intervals")


def context_sizes(sizes: Sequence[Mapping[str, Any]]) -> Plot:
    axes = _axes("maximum number of context images", "AUC")
    title = "AUC by the amount of context"
    counts = [one["images"] for one in sizes]
    if sizes[0]["auc_ci"]:
        low, high = np.transpose([one["auc_ci"] for one in sizes])
        axes.fill_between(counts, low, high, alpha=0.15)
        title += ", with its 95% interval"
    axes.plot(counts, [one["auc"] for one in sizes], "o-")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _finish(axes, title)


def training_loss(run: Run, phase: int) -> Plot:
    axes = _axes("epoch", "loss")
    histories = {fold: run.history(fold, phase) for fold in run.folds if run.summary(fold, phase)}
    for fold, history in histories.items():
        if "loss" in history:
            axes.plot(history["epoch"], history["loss"], ".-", color=f"C{fold}", label=f"fold {fold}")
        if "val_loss" in history:
            axes.plot(history["epoch"], history["val_loss"], "x--", color=f"C{fold}")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    title = f"Phase {phase}: training loss"
    if any("val_loss" in history for history in histories.values()):
        title += " (solid) and validation loss (dashed)"
    return _finish(axes, title)
