"""The folder of a paper's files."""

from collections.abc import Sequence
from pathlib import Path

from ciffnet.reporting.measuring import Evaluation, Options
from ciffnet.reporting.paper import cohort, flow, latex, performance, provenance
from tfrecords_tools._support.errors import listing
from tfrecords_tools._support.files import write_text
from tfrecords_tools._support.messages import warn
from tfrecords_tools._support.outputs import ResultsFolder
from tfrecords_tools.delimited import to_csv

_PROVENANCE = "provenance.json"
_TABLES = {
    "cohort": cohort.table,
    "flow": flow.table,
    "performance": performance.overall,
    "subgroups": performance.by_subgroup,
}
_FIGURES = ("roc", "calibration", "decision")
_FIGURE_FORMATS = ("pdf", "svg")
_NAMES = (
    *(f"{name}.{ending}" for name in _TABLES for ending in ("csv", "tex")),
    *(f"{name}.{ending}" for name in _FIGURES for ending in _FIGURE_FORMATS),
)


def folder(out: Path) -> ResultsFolder:
    """The folder of `evaluate --out`.

    Args:
        out: Its place.

    Returns:
        The folder, with the names of all that may be written there.
    """
    return ResultsFolder(out, _PROVENANCE, _NAMES)


def write(evaluation: Evaluation, options: Options, inputs: Sequence[Path], out: Path) -> None:
    """`inputs` are the files of scores and the tables that the command itself read."""
    from ciffnet.reporting.paper import figures  # Matplotlib is slow to import.

    tables = {name: make(evaluation) for name, make in _TABLES.items()}
    with folder(out).writing(provenance.describe(evaluation, options, inputs)) as scratch:
        for name, table in tables.items():
            write_text(scratch / f"{name}.csv", to_csv(table.frame))
            write_text(scratch / f"{name}.tex", latex.document(table.printed, name))
        drawn = figures.write(evaluation, scratch, _FIGURE_FORMATS)
    if lacking := [name for name in _FIGURES if name not in drawn]:
        warn(
            f"{out} has no figure for {listing(lacking)}. Figures need both classes, and all but "
            "the ROC curve need scores from 0 to 1."
        )
