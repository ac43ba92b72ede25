"""Lesions as images: beside their siblings, as in the paper's figure 8, and under heat maps."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from matplotlib import colormaps
from PIL import Image

from ciffnet.evaluation.metrics import defined
from ciffnet.evaluation.run_scores import Attention
from ciffnet.runs import folder, weights
from ciffnet.runs.folder import Run
from tfrecords_tools._support.messages import warn
from tfrecords_tools.images import pixels
from tfrecords_tools.links.groups import NO_PATIENT
from tfrecords_tools.records import Records

if TYPE_CHECKING:
    from ciffnet.inference.predictor import Predictor
    from ciffnet.models.network import Network


_THUMBNAIL = 144
_CASES = 4
_MISTAKES = 6
_MOST_SIBLINGS = 10
SMALLEST_MOVE = 0.05  # A smaller change of a score says too little about context to be shown.


class Lesion(NamedTuple):
    row: int
    name: str
    label: int  # -1 where it is unknown
    attention: float | None = None  # a sibling's weight, if the fusion layer gives one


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


def _heat_png(heat: np.ndarray) -> str:
    """A PNG in base 64. It skips the colour map's dark end, and is the more opaque the hotter it is."""
    colours = colormaps["viridis"](0.35 + 0.65 * heat, bytes=True)
    colours[..., 3] = 200 * np.minimum(1.5 * heat, 1)
    buffer = io.BytesIO()
    Image.fromarray(colours).save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


class Gallery:
    """Picks the lesions that a page shows, and keeps one thumbnail of each.

    A `row` is an image's index in the records. `thumbnails` and `heat` hold images by row, in base 64.
    """

    def __init__(self, records: Records) -> None:
        self.records = records
        self.thumbnails: dict[int, str] = {}
        self.heat: dict[int, str] = {}
        self.has_attention = False  # whether any sibling so far has had a weight

    def add_heat(self, predictor: "Predictor", networks: Sequence["Network"], rows: np.ndarray) -> None:
        """Render each row's heat map, as an image that is transparent where there is no heat."""
        from ciffnet.inference.heat_maps import has_heat_maps, heat_maps

        if not all(map(has_heat_maps, networks)):
            warn("--heat-maps has no effect, since this model has no maps of the whole image.")
        elif len(rows):
            for row, heat in zip(rows, heat_maps(predictor, networks, self.records, rows), strict=True):
                self.heat[row] = _heat_png(heat)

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

    def most_moved(
        self, attention: Mapping[int, Attention], rows: pd.DataFrame, alone: np.ndarray
    ) -> dict[str, list[Case]]:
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
            furthest = [n for n in np.argsort(-moved, kind="stable")[:_CASES] if moved[n] >= SMALLEST_MOVE]
            cases[title] = [self._case(row[n], scores[n], alone[n], attention[row[n]]) for n in furthest]
        return cases

    def siblings(self, attention: Attention) -> list[Lesion]:
        """A lesion's siblings from the most attention down, or in their own order if there are no weights."""
        order = np.argsort(-attention.weights, kind="stable")
        most = order[attention.siblings[order] >= 0][:_MOST_SIBLINGS]
        self.has_attention |= bool(np.isfinite(attention.weights[most]).any())
        return [self.lesion(attention.siblings[n], attention.weights[n]) for n in most]

    def _case(self, row: int, score: float, alone: float, attention: Attention) -> Case:
        patient = patient_name(self.records.rows["patient_id"][row])
        return Case(self.lesion(row), patient, score, alone, self.siblings(attention))

    def _rows_in_records(self, rows: pd.DataFrame) -> np.ndarray:
        return np.asarray(pd.Index(self.records.rows["image_name"]).get_indexer(rows["image_name"]))

    def lesion(self, row: int, attention: float = np.nan) -> Lesion:
        """Describe a row's lesion, and keep its thumbnail."""
        if row not in self.thumbnails and self.records.manifest.size:
            side = min(_THUMBNAIL, self.records.manifest.size)
            buffer = io.BytesIO()
            pixels.square(self.records.jpeg(row), side, "squash").save(buffer, "JPEG", quality=85)
            self.thumbnails[row] = base64.b64encode(buffer.getvalue()).decode()
        rows = self.records.rows
        return Lesion(row, rows["image_name"][row], int(rows["target"][row]), defined(attention))


def stored_attention(run: Run, chosen: Mapping[int, int]) -> dict[int, Attention]:
    """Read the attention that the chosen models stored for their held-out images, by row in the records."""
    found: dict[int, Attention] = {}
    for fold, phase in chosen.items():
        stored = weights.load(run.phase(fold, phase) / folder.ATTENTION)
        found.update(zip(stored["rows"], map(Attention, stored["siblings"], stored["weights"]), strict=True))
    return found
