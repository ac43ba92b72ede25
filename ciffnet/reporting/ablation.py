"""The tables of `ablate`, in which the paper's figures stand beside ours."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from ciffnet.evaluation.formatting import bounded, gain_column, shown
from ciffnet.reporting import latex
from ciffnet.reporting.tables import Result, Table
from tfrecords_tools._support.files import write_text
from tfrecords_tools._support.outputs import ResultsFolder
from tfrecords_tools.tables.output import to_csv

TITLES = {
    "table1": "Table I, the gain from each module over the baseline",
    "table2": "Table II, CIFF-Net and its rivals, with their gains over the backbone alone",
    "context": "The number of context images, with the gain over a model that was trained with none",
    "phases": "The gain from each phase over the one before it",
}


def ablation_folder(out: Path, study: str) -> ResultsFolder:
    """Name the files of one study.

    Args:
        out: The folder, which several studies may share.
        study: One of `TITLES`.

    Returns:
        The folder of results, which refuses to replace a file that ciffnet did not write.
    """
    return ResultsFolder(out, f"{study}.json", [f"{study}.csv", f"{study}.tex"])


def write_ablation(result: Result, out: Path) -> None:
    """Write a study as JSON, as CSV with every digit, and as LaTeX.

    Args:
        result: What `ablate` returns.
        out: The folder.
    """
    study, notes = result["study"], " ".join(result["notes"])
    tables = [one._replace(title=f"{one.title} {notes}") for one in ablation_tables(result)]
    with ablation_folder(out, study).writing(dict(result)) as draft:
        write_text(draft / f"{study}.csv", to_csv(_as_frame(result["rows"])))
        write_text(draft / f"{study}.tex", latex.document(tables, study))


def _as_frame(rows: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    """Each interval becomes two columns, and the paper's columns come last."""
    flat = []
    for row in rows:
        cells = {}
        for key, value in row.items():
            if key.endswith("_ci"):
                name = key.removesuffix("_ci")
                cells[f"{name}_low"], cells[f"{name}_high"] = value or (None, None)
            else:
                cells[key] = value
        flat.append(cells)
    frame = pd.DataFrame(flat)
    return frame[sorted(frame, key=lambda name: name.startswith("paper_"))]


def ablation_tables(result: Result) -> list[Table]:
    """Lay a study out as text.

    Args:
        result: What `ablate` returns.

    Returns:
        A table for each backbone.
    """
    tables = []
    for backbone in dict.fromkeys(row["backbone"] for row in result["rows"]):
        rows = [row for row in result["rows"] if row["backbone"] == backbone]
        measure, heading = ("gain", "gain") if result["study"] == "phases" else ("auc", "AUC")
        cells = [
            [
                row["row"],
                bounded(row) if "auc" in row else "not measured",
                gain,
                *(shown(row[name], 2) if name in row else "" for name in ("sensitivity", "specificity")),
                shown(row[f"paper_{measure}"]) if "paper_model" in row else "",
                row.get("paper_model", ""),
            ]
            for row, gain in zip(rows, gain_column(rows), strict=True)
        ]
        header = ["", "our AUC", "our gain", "sens.", "spec.", f"paper's {heading}", "paper's model"]
        tables.append(Table(header, cells, f"{TITLES[result['study']]}. The backbone is {backbone}."))
    return tables
