"""Lesions as pictures: beside their siblings, as in the paper's figure 8, and under heat maps."""

import base64
import io
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from matplotlib import colormaps
from PIL import Image

from ciffnet.reporting.attention import Attended, Attention
from tfrecords_tools import pixels
from tfrecords_tools._support.messages import warn
from tfrecords_tools.links.groups import NO_PATIENT
from tfrecords_tools.records import Records

if TYPE_CHECKING:
    from ciffnet.inference.passes import Passes
    from ciffnet.models.network import Network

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
    alone: float  # the score without context
    siblings: list[Lesion]


class Mistake(NamedTuple):
    lesion: Lesion
    score: float


def patient_name(patient_id: str) -> str:
    """The id, or "" for one that was made up because the table gave none."""
    return "" if patient_id == "patient" or patient_id.startswith(NO_PATIENT) else patient_id


def _heat_picture(heat: np.ndarray) -> str:
    """A PNG in base 64. It skips the colour map's dark end, and is the more opaque the hotter it is."""
    colours = colormaps["viridis"](0.35 + 0.65 * heat, bytes=True)
    colours[..., 3] = 200 * np.minimum(1.5 * heat, 1)
    buffer = io.BytesIO()
    Image.fromarray(colours).save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


class Gallery:
    """Makes cases, and keeps one thumbnail of each image that they show.

    A `row` is a number in the records. The pictures are kept by it, in base 64.
    """

    def __init__(self, records: Records) -> None:
        self.records = records
        self.thumbnails: dict[int, str] = {}
        self.heat: dict[int, str] = {}

    def add_heat(self, passes: "Passes", networks: Sequence["Network"], rows: np.ndarray) -> None:
        """Keep a picture of each row's heat map, which is clear where there is no heat."""
        from ciffnet.inference.heat_maps import heat_maps

        if not all(network.shows_heat for network in networks):
            warn("--heat-maps has no effect, since this model has no maps of the whole image.")
        elif len(rows):
            for row, heat in zip(rows, heat_maps(passes, networks, self.records, rows), strict=True):
                self.heat[row] = _heat_picture(heat)

    def worst(self, rows: pd.DataFrame) -> dict[str, list[Mistake]]:
        """The lesions whose scores are furthest from their labels, by the title of each kind."""
        rows = rows.assign(row=self._rows_in_records(rows))
        kinds = {
            "The positives with the lowest scores": rows[rows["label"] == 1].nsmallest(_MISTAKES, "score"),
            "The negatives with the highest scores": rows[rows["label"] == 0].nlargest(_MISTAKES, "score"),
        }
        mistakes = {}
        for title, some in kinds.items():
            mistakes[title] = [Mistake(self.lesion(one.row), one.score) for one in some.itertuples()]
        return mistakes

    def most_moved(self, attended: Attended, rows: pd.DataFrame, alone: np.ndarray) -> dict[str, list[Case]]:
        """The lesions whose score context moved furthest, by their label and the direction."""
        row = self._rows_in_records(rows)
        scores = rows["score"].to_numpy()
        positive = rows["label"].to_numpy() == 1
        rise = np.where(rows["count"] > 1, scores - alone, 0)
        kinds = {
            "Context helped: positives whose score it raised": np.where(positive, rise, 0),
            "Context helped: negatives whose score it lowered": np.where(positive, 0, -rise),
            "Context misled: positives whose score it lowered": np.where(positive, -rise, 0),
            "Context misled: negatives whose score it raised": np.where(positive, 0, rise),
        }
        cases = {}
        for title, moved in kinds.items():
            furthest = [n for n in np.argsort(-moved, kind="stable")[:_CASES] if moved[n] > 0]
            cases[title] = [self._case(row[n], scores[n], alone[n], attended[row[n]]) for n in furthest]
        return cases

    def siblings(self, attention: Attention) -> list[Lesion]:
        """Those that a lesion attended to most."""
        order = np.argsort(-attention.weights, kind="stable")
        shown = order[attention.siblings[order] >= 0][:_MOST_SIBLINGS]
        return [self.lesion(attention.siblings[n], attention.weights[n]) for n in shown]

    def _case(self, row: int, score: float, alone: float, attention: Attention) -> Case:
        patient = patient_name(self.records.rows["patient_id"][row])
        return Case(self.lesion(row), patient, score, alone, self.siblings(attention))

    def _rows_in_records(self, rows: pd.DataFrame) -> np.ndarray:
        return np.asarray(pd.Index(self.records.rows["image_name"]).get_indexer(rows["image_name"]))

    def lesion(self, row: int, attention: float = 0.0) -> Lesion:
        if row not in self.thumbnails and self.records.manifest.size:
            side = min(_THUMBNAIL, self.records.manifest.size)
            buffer = io.BytesIO()
            pixels.square(self.records.jpeg(row), side, "squash").save(buffer, "JPEG", quality=85)
            self.thumbnails[row] = base64.b64encode(buffer.getvalue()).decode()
        rows = self.records.rows
        return Lesion(row, rows["image_name"][row], int(rows["target"][row]), float(attention))
