"""Lesions as pictures: beside their siblings, as in the paper's figure 8, and under heat maps."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from matplotlib import colormaps
from PIL import Image

from ciffnet.reporting.external import Attended
from ciffnet.runs import folder, weights
from ciffnet.runs.folder import Run
from tfrecords_tools import pixels
from tfrecords_tools.records import Records

if TYPE_CHECKING:
    from ciffnet.models.network import Network
    from ciffnet.runtime.passes import Passes

_THUMBNAIL = 144
_CASES = 4
_MISTAKES = 6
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


class Mistake(NamedTuple):
    lesion: Lesion
    score: float


def attended_in(run: Run, chosen: Mapping[int, int]) -> Attended:
    found: Attended = {}
    for fold, phase in chosen.items():
        stored = weights.load(run.phase(fold, phase) / folder.ATTENTION)
        found |= dict(
            zip(stored["rows"], zip(stored["siblings"], stored["weights"], strict=True), strict=True)
        )
    return found


def patient_name(patient_id: str) -> str:
    """The id, or "" for one that was made up because the table gave none."""
    return "" if patient_id == "patient" or patient_id.startswith("image:") else patient_id


class Gallery:
    """Makes cases, and keeps one thumbnail of each image that they show."""

    def __init__(self, records: Records) -> None:
        self.records = records
        self.thumbnails: dict[int, str] = {}
        self.heat: dict[int, str] = {}

    def add_heat(self, passes: "Passes", networks: Sequence["Network"], rows: np.ndarray) -> None:
        """Keep a picture of each row's heat map, which is clear where there is no heat."""
        from ciffnet.runtime.heat_maps import heat_maps

        if len(rows) and all(network.shows_heat for network in networks):
            for row, heat in zip(rows, heat_maps(passes, networks, self.records, rows), strict=True):
                colours, buffer = colormaps["viridis"](0.35 + 0.65 * heat, bytes=True), io.BytesIO()
                colours[..., 3] = 200 * np.minimum(1.5 * heat, 1)
                Image.fromarray(colours).save(buffer, "PNG")
                self.heat[row] = base64.b64encode(buffer.getvalue()).decode()

    def worst(self, rows: pd.DataFrame) -> dict[str, list[Mistake]]:
        rows = rows.assign(place=self._places(rows))
        kinds = {
            "The positives with the lowest scores": rows[rows["label"] == 1].nsmallest(_MISTAKES, "score"),
            "The negatives with the highest scores": rows[rows["label"] == 0].nlargest(_MISTAKES, "score"),
        }
        return {
            title: [Mistake(self._lesion(one.place), one.score) for one in some.itertuples()]
            for title, some in kinds.items()
        }

    def _places(self, rows: pd.DataFrame) -> np.ndarray:
        return np.asarray(pd.Index(self.records.rows["image_name"]).get_indexer(rows["image_name"]))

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

    def most_moved(self, context: Attended, rows: pd.DataFrame, alone: np.ndarray) -> dict[str, list[Case]]:
        """The lesions whose score context moved furthest, by their label and the direction."""
        place = self._places(rows)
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
