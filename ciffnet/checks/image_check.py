"""Checks each scored image for poor quality and for drift, against a run's profiles of its images."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from ciffnet.checks.image_profile import ImageProfile, command_that_adds
from ciffnet.checks.image_quality import Quality, measure_quality
from ciffnet.runs.folder import Run
from tfrecords_tools._support.errors import counted, listing
from tfrecords_tools.records import Records

# The reasons in words, by their keys in JSON.
REASONS = {
    "unlike": "unlike the training images",
    "colours": "red and blue swapped, or a negative",
    "blurred": "blurred",
    "blank": "blank or nearly so",
    "small": "far smaller than the model's size",
}


class ImageCheck:
    """Finds the images that are of poor quality, or unlike those that a run trained on.

    `Ensemble.in_parts` gives each image's pixels to `measure`, and then its vectors to `add`.

    Attributes:
        faults: For each row of the records, a column of booleans for each of REASONS.
    """

    def __init__(self, profiles: Sequence[ImageProfile | None], records: Records) -> None:
        """`profiles` are those of the ensemble's first networks, with None for one that has none."""
        self.profiles = {place: one for place, one in enumerate(profiles) if one is not None}
        self.faults = pd.DataFrame(False, records.rows.index, list(REASONS))
        self._sides = records.rows["original_side"].to_numpy()
        self._pixels = next((one.pixels for one in self.profiles.values()), None)
        self._qualities: dict[int, Quality] = {}

    def measure(self, row: int, pixels: np.ndarray) -> None:
        """Measure an image's quality. Several threads may call this at once."""
        if self._pixels:
            self._qualities[row] = measure_quality(pixels, self._pixels.measured_at)

    def add(self, rows: np.ndarray, vectors: Sequence[np.ndarray]) -> None:
        """Fill in `faults` for rows that were measured, given each network's vectors of them."""
        if not (usual := self._pixels):
            return
        qualities = [self._qualities.pop(row) for row in rows.tolist()]
        sharpness, contrast, textures, colours = map(np.array, zip(*qualities, strict=True))
        blank, soft = contrast < usual.least_contrast, sharpness < usual.least_sharpness
        # A blank or blurred image has another texture too, which needs no second reason.
        other_texture = usual.has_other_texture(textures) & ~(blank | soft)
        found = {
            "unlike": (self._relative_distances(vectors) > 1) | other_texture,
            "colours": usual.has_reversed_colours(colours) & ~blank,
            "blurred": soft & ~blank,
            "blank": blank,
            "small": (self._sides[rows] > 0) & (self._sides[rows] < usual.least_side),
        }
        self.faults.loc[rows, list(found)] = np.column_stack(list(found.values()))

    def _relative_distances(self, vectors: Sequence[np.ndarray]) -> np.ndarray:
        """Each network's distance over its own limit, averaged as the networks' scores are."""
        relative, last, distances = [], None, np.zeros(0)
        for place, profile in self.profiles.items():
            # Under a frozen backbone, all folds may give the same vectors, and so the same distances.
            space = vectors[place], profile.scale, profile.sketches
            if last is None or not all(map(np.array_equal, space, last)):
                distances, last = profile.distances(vectors[place]), space
            relative.append(distances / profile.furthest)
        return np.asarray(np.mean(relative, axis=0))

    def warnings(self) -> dict[int, str]:
        """Return the faults of each image that has any, in words, by its row."""
        faulty, words = self.faults[self.faults.any(axis=1)], np.array(list(REASONS.values()))
        return {row: "; ".join(words[own]) for row, own in zip(faulty.index, faulty.to_numpy(), strict=True)}


def check_for(run: Run, chosen: Mapping[int, int], records: Records) -> ImageCheck:
    """Make the check for some models. It finds nothing if the run has no profile of images."""
    return ImageCheck([ImageProfile.read(run, fold, phase) for fold, phase in chosen.items()], records)


def unchecked(run: Run, chosen: Mapping[int, int], check: ImageCheck) -> list[str]:
    """Return a message if there are images, and no profile to check them against."""
    if check.profiles or not run.description.records.size:
        return []
    return [
        f"{run.path} has no profile of its images, so blurred, blank, small or unfamiliar ones go "
        f"unnoticed. This adds one from its records, and trains nothing: {command_that_adds(run, chosen)}"
    ]


_MOST_NAMED = 20
_MOST_SIBLINGS_NAMED = 4


def describe_warnings(
    names: pd.Series, warnings: Mapping[int, str], contexts: Mapping[int, np.ndarray]
) -> str:
    """Warn of faulty images. `contexts` has, by row, the lesions that each was context for."""
    lines = []
    for row, reasons in list(warnings.items())[:_MOST_NAMED]:
        line = f"{names[row]}: {reasons}."
        if len(served := contexts.get(row, ())):
            siblings = listing(names[served], _MOST_SIBLINGS_NAMED)
            line += f" It was context for {counted(len(served), 'lesion')}: {siblings}."
        lines.append(line)
    if len(warnings) > _MOST_NAMED:
        lines.append(
            f"And {len(warnings) - _MOST_NAMED:,} more, which --details marks in its column warning."
        )
    scores = "its score" if len(warnings) == 1 else "their scores"
    opening = f"{len(warnings):,} of {counted(len(names), 'image')} failed the image check"
    if any(map(len, contexts.values())):
        lines.append("Such an image can move its siblings' scores too. Replace it, or leave it out.")
    return "\n  ".join([f"{opening}, so {scores} may be wrong:", *lines])


def served_by(faulty: np.ndarray, rows: np.ndarray, siblings: np.ndarray) -> dict[int, np.ndarray]:
    """For each of the `faulty` rows, those of `rows` that have it among their `siblings`."""
    return {row: rows[(siblings == row).any(axis=1)] for row in faulty.tolist()}
