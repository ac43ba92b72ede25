"""The folder of a paper's files."""

from collections.abc import Sequence
from pathlib import Path

from ciffnet.reporting.measuring import Evaluation, Options
from ciffnet.reporting.paper import cohort, flow, latex, performance, provenance
from ciffnet_support.atomic import write_json, write_text
from ciffnet_support.errors import InputError, listing
from ciffnet_support.terminal import note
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
NAMES = (
    *(f"{name}.{ending}" for name in _TABLES for ending in ("csv", "tex")),
    *(f"{name}.{ending}" for name in _FIGURES for ending in _FIGURE_FORMATS),
    _PROVENANCE,
)


def require_own(out: Path) -> None:
    """An earlier evaluation's files are replaced, and anyone else's under those names are not."""
    mark = out / _PROVENANCE
    is_ours = mark.is_file() and b'"ciffnet"' in mark.read_bytes()
    if not is_ours and (taken := [name for name in NAMES if (out / name).exists()]):
        raise InputError(
            f"--out {out} has {listing(taken)}, which ciffnet did not write. Choose another folder."
        )


def write(evaluation: Evaluation, options: Options, inputs: Sequence[Path], out: Path) -> None:
    """`inputs` are the files of scores and the tables that the command itself read."""
    from ciffnet.reporting.paper import figures  # Matplotlib is slow to import.

    tables = {name: make(evaluation) for name, make in _TABLES.items()}
    described = provenance.describe(evaluation, options, inputs)
    for name in NAMES[:-1]:  # After a stop midway, no earlier table may stand among the new ones.
        (out / name).unlink(missing_ok=True)
    write_json(out / _PROVENANCE, described)
    for name, table in tables.items():
        write_text(out / f"{name}.csv", to_csv(table.frame))
        write_text(out / f"{name}.tex", latex.document(table.printed, name))
    drawn = figures.write(evaluation, out, _FIGURE_FORMATS)
    if lacking := [name for name in _FIGURES if name not in drawn]:
        note(
            f"Warning: {out} has no figure for {listing(lacking)}. Figures need both classes, and all but "
            "the ROC curve need scores from 0 to 1."
        )
