"""The flow of images and patients from the table to the analysis, with each exclusion."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import pandas as pd

from ciffnet.reporting.measuring import Evaluation
from ciffnet.reporting.paper.table import PaperTable
from ciffnet.reporting.tables import Table
from tfrecords_tools import flow
from tfrecords_tools.flow import Step

_COUNTS = ("images", "patients", "positives")
_TITLE = (
    "From the table to the analysis. A patient counts as excluded at the step that takes their last image."
)


def table(evaluation: Evaluation) -> PaperTable:
    """Each of its lines holds what remains, and an exclusion also what it took."""
    flows = _flows(evaluation)
    lines = [{"data": data, **line} for data, own in flows.items() for line in _lines(*own)]
    printed = []
    for line in lines:
        is_exclusion = "excluded_images" in line
        name = f"excluded: {line['step']}" if is_exclusion else line["step"]
        counts = [line[f"excluded_{count}" if is_exclusion else count] for count in _COUNTS]
        cells = ["unknown" if count is None else f"{count:,}" for count in counts]
        printed.append([f"{line['data']}, {name}" if len(flows) > 1 else name, *cells])
    columns = ["data", "step", *_COUNTS, *(f"excluded_{count}" for count in _COUNTS)]
    frame = pd.DataFrame(lines, columns=columns).convert_dtypes()
    return PaperTable(frame, [Table(["", *_COUNTS], printed, _TITLE)])


def _flows(evaluation: Evaluation) -> dict[str, tuple[list[Step], str]]:
    """By each data set's part in the study, its steps and what became of the images that remain."""
    if evaluation.file:
        return {"study": (evaluation.file.flow, "analysed")}
    run, external = evaluation.runs[0], evaluation.external
    described, images = run.description, run.images
    if external:
        records = external.records
        seen = {"patients seen in training": _others(records.rows, external.rows)}
        flows = {
            "development": (_continued(described.records.flow, images, {}), "trained on"),
            "test": (_continued(records.manifest.flow, records.rows, seen), "analysed"),
        }
    else:
        unscored = {"folds not trained to this phase": _others(images, evaluation.rows)}
        flows = {"study": (_continued(described.records.flow, images, unscored), "analysed")}
    for number, extra in enumerate(described.extras, start=1):
        if extra.flow:  # Each fold then leaves out those that are linked to its held-out patients.
            flows[f"extra {number} ({Path(extra.places[-1]).name})"] = extra.flow, "offered for training"
    return flows


def _others(rows: pd.DataFrame, analysed: pd.DataFrame) -> list[str]:
    return rows["image_name"][~rows["image_name"].isin(analysed["image_name"])].tolist()


def _continued(prepared: Sequence[Step], rows: pd.DataFrame, exclusions: dict[str, list[str]]) -> list[Step]:
    """Records from before format version 3 do not know their table, so their flow starts with them."""
    start, *later = flow.steps(rows, exclusions)
    return [*(prepared or [start.model_copy(update={"name": "records"})]), *later]


def _lines(steps: Sequence[Step], outcome: str) -> Iterator[dict[str, Any]]:
    def remaining(name: str, step: Step) -> dict[str, Any]:
        return {"step": name, **step.model_dump(include=set(_COUNTS))}

    yield remaining(f"in the {steps[0].name}", steps[0])
    for before, after in pairwise(steps):
        line = remaining(after.name, after)
        for count in _COUNTS:
            earlier = getattr(before, count)
            line[f"excluded_{count}"] = None if earlier is None else earlier - line[count]
        yield line
    yield remaining(outcome, steps[-1])
