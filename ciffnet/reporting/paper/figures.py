"""The report's main plots as vector files of a journal's column width."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib

from ciffnet.reporting import plots
from ciffnet.reporting.measuring import Evaluation
from tfrecords_tools._support.files import atomic_write

_SIZE_IN_INCHES = 85 / 25.4, 75 / 25.4
# Journals refuse Type 3 fonts, and ask for text that can be edited. The salt keeps an SVG's ids the same.
_STYLE: Any = {
    "font.size": 8,
    "lines.linewidth": 1,
    "lines.markersize": 3,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "ciffnet",
}
_UNDATED = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


def write(evaluation: Evaluation, out: Path, formats: Sequence[str]) -> list[str]:
    """Write those that the data allow, and return their names."""
    result = evaluation.result
    if result["auc"] is None:
        return []
    with matplotlib.rc_context(_STYLE):
        drawn = {
            "roc": plots.ranking_curves(evaluation.rows["label"], evaluation.scores, result["controls"])[0]
        }
        if risks := result["risk"]:
            drawn |= {
                "calibration": plots.calibration_of_risks(risks),
                "decision": plots.decision_curve(risks),
            }
        for name, plot in drawn.items():
            plot.figure.set_size_inches(_SIZE_IN_INCHES)
            for ending in formats:
                with atomic_write(out / f"{name}.{ending}") as draft:
                    plot.figure.savefig(draft, format=ending, metadata=_UNDATED[ending])
    return list(drawn)
