"""The plot that each phase keeps."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator


def plot_history(
    history: Sequence[Mapping[str, Any]], title: str, chosen: int, monitor: str, path: Path
) -> None:
    validation = "reported fold (optimistic)" if monitor == "fold" else "validation"
    panels = {"Loss": {"loss": "training", "val_loss": validation}, "AUC": {"val_auc": validation}}
    if monitor == "train":
        panels = {"Loss": {"loss": "training"}}
    elif history and "val_auc" not in history[0]:
        panels = {"Loss": {"loss": "training", "val_loss": f"1 − Dice, {validation}"}}
    panels["Learning rate"] = {"learning_rate": ""}
    epochs = [logs["epoch"] for logs in history]
    figure = Figure(figsize=(3.6 * len(panels), 3.2))
    figure.subplots_adjust(left=0.1, right=0.98, top=0.82, bottom=0.16, wspace=0.35)
    figure.suptitle(f"{title}: epoch {chosen} is kept" if chosen else title)
    for axes, (name, series) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for key, label in series.items():
            colour = "C1" if key.startswith("val") else "C0"
            axes.plot(epochs, [logs[key] for logs in history], ".-", color=colour, label=label)
        axes.axvline(chosen, color="grey", linestyle=":")
        axes.set(title=name, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if any(series.values()):
            axes.legend(frameon=False)
        else:
            highest = max((logs["learning_rate"] for logs in history), default=0)
            axes.set_ylim(bottom=0, top=1.1 * (highest or 1))
            axes.ticklabel_format(axis="y", scilimits=(0, 0))
    figure.savefig(path, dpi=100)
