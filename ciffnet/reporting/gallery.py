"""The paper's figure 8: a lesion beside its siblings, with the attention that each got."""

import base64
import io
from typing import NamedTuple

import numpy as np
import pandas as pd

from ciffnet.runs import folder, weights
from ciffnet.runs.folder import Run
from tfrecords_tools import pixels
from tfrecords_tools.records import Records

_THUMBNAIL = 144
_CASES = 4
_MOST_SIBLINGS = 10


class Lesion(NamedTuple):
    row: int
    name: str
    label: int  # -1 where it is unknown
    attention: float = 0.0


class Case(NamedTuple):
    lesion: Lesion
    patient: str
    score: float
    alone: float
    siblings: list[Lesion]


def patient_name(patient_id: str) -> str:
    """The id, or "" for one that was made up because the table gave none."""
    return "" if patient_id == "patient" or patient_id.startswith("image:") else patient_id


class Gallery:
    """Makes cases, and keeps one thumbnail of each image that they show."""

    def __init__(self, records: Records) -> None:
        self.records = records
        self.thumbnails: dict[int, str] = {}

    def case(self, row: int, score: float, alone: float, siblings: np.ndarray, attention: np.ndarray) -> Case:
        order = np.argsort(-attention, kind="stable")
        shown = [
            self._lesion(siblings[n], attention[n]) for n in order[siblings[order] >= 0][:_MOST_SIBLINGS]
        ]
        patient = patient_name(self.records.rows["patient_id"][row])
        return Case(self._lesion(row), patient, score, alone, shown)

    def _lesion(self, row: int, attention: float = 0.0) -> Lesion:
        if row not in self.thumbnails and not self.records.manifest.features:
            buffer, side = io.BytesIO(), min(_THUMBNAIL, self.records.manifest.size)
            pixels.square(self.records.jpeg(row), side, "squash").save(buffer, "JPEG", quality=85)
            self.thumbnails[row] = base64.b64encode(buffer.getvalue()).decode()
        rows = self.records.rows
        return Lesion(row, rows["image_name"][row], int(rows["target"][row]), float(attention))

    def most_moved(
        self, run: Run, phase: int, rows: pd.DataFrame, alone: np.ndarray
    ) -> dict[str, list[Case]]:
        """The lesions whose score context moved furthest, by their label and the direction."""
        context: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        for fold in rows["fold"].unique():
            stored = weights.load(run.phase(fold, phase) / folder.ATTENTION)
            attended = zip(stored["siblings"], stored["weights"], strict=True)
            context |= dict(zip(stored["rows"], attended, strict=True))
        place = pd.Index(self.records.rows["image_name"]).get_indexer(rows["image_name"])
        scores, positive = rows["score"].to_numpy(), rows["label"].to_numpy() == 1
        rise = np.where(rows["count"] > 1, scores - alone, 0)
        kinds = {
            "Context helped: positives whose score it raised": rise * positive,
            "Context helped: negatives whose score it lowered": -rise * ~positive,
            "Context misled: positives whose score it lowered": -rise * positive,
            "Context misled: negatives whose score it raised": rise * ~positive,
        }
        return {
            title: [
                self.case(place[n], scores[n], alone[n], *context[place[n]])
                for n in np.argsort(-moved, kind="stable")[:_CASES]
                if moved[n] > 0
            ]
            for title, moved in kinds.items()
        }
