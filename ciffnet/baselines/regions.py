"""A picture of which region made a bag positive."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from ciffnet.baselines.features import GRID, Describer
from ciffnet.baselines.selection import Outcome, Trial
from ciffnet_support.atomic import atomic_write

_METHODS = ("DC-SMIL", "MIL-RL")
_COLUMNS = 6


def draw_regions(
    results: Sequence[tuple[Trial, Outcome]],
    image: Callable[[int], np.ndarray],
    names: Sequence[str],
    labels: np.ndarray,
    features: Describer,
    path: Path,
) -> None:
    """Each method's highest-scoring held-out images, with the cell that gave the score outlined."""
    figure = Figure(figsize=(2 * _COLUMNS, 5.2), layout="constrained")
    figure.suptitle(f"The region that gave each score: top held-out images, {features.name} features")
    for method, panels in zip(_METHODS, figure.subplots(len(_METHODS), _COLUMNS), strict=True):
        scored = [
            one
            for trial, outcome in results
            if trial.method == method
            for one in zip(outcome.scores, trial.test, outcome.witnesses, strict=True)
        ]
        for axes in panels:
            axes.set(xticks=[], yticks=[], frame_on=False)
        panels[0].set_ylabel(method)
        for axes, (score, row, witness) in zip(panels, sorted(scored, reverse=True), strict=False):
            axes.imshow(np.clip(image(row), 0, 1), extent=(0, GRID, GRID, 0))
            down, across = features.cells[witness]
            axes.add_patch(Rectangle((across, down), 1, 1, fill=False, color="lime", linewidth=2))
            truth = "positive" if labels[row] else "negative"
            axes.set_title(f"{names[row][-24:]}\n{truth}, score {score:+.2f}", fontsize=9, parse_math=False)
    with atomic_write(path) as draft:
        figure.savefig(draft, format="png", dpi=90)
