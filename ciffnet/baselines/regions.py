"""A picture of which region made a bag positive."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from ciffnet.baselines.features import GRID, Describer, Images
from ciffnet.baselines.selection import Result, of_method
from tfrecords_tools._support.files import atomic_write

_METHODS = ("DC-SMIL", "MIL-RL")
_COLUMNS = 6


def draw_regions(results: Sequence[Result], images: Images, features: Describer, path: Path) -> None:
    """Each method's highest-scoring held-out images, with the cell that gave the score outlined."""
    figure = Figure(figsize=(2 * _COLUMNS, 5.2), layout="constrained")
    figure.suptitle(f"The region that gave each score: top held-out images, {features.name} features")
    for method, panels in zip(_METHODS, figure.subplots(len(_METHODS), _COLUMNS), strict=True):
        scored: list[tuple[float, int, int]] = []
        for trial, outcome in of_method(results, method):
            scored += zip(outcome.scores, trial.test, outcome.witnesses, strict=True)
        for axes in panels:
            axes.set(xticks=[], yticks=[], frame_on=False)
        panels[0].set_ylabel(method)
        for axes, (score, row, witness) in zip(panels, sorted(scored, reverse=True), strict=False):
            axes.imshow(np.clip(images.read(row), 0, 1), extent=(0, GRID, GRID, 0))
            down, across = features.cells[witness]
            axes.add_patch(Rectangle((across, down), 1, 1, fill=False, color="lime", linewidth=2))
            truth = "positive" if images.labels[row] else "negative"
            title = f"{images.names[row][-24:]}\n{truth}, score {score:+.2f}"
            axes.set_title(title, fontsize=9, parse_math=False)
    with atomic_write(path) as draft:
        figure.savefig(draft, format="png", dpi=90)
