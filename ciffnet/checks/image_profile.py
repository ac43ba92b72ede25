"""What a trained phase's images were like, and the limits beyond which another image fails the check.

Each fold and phase has its own, since each may have its own space of vectors.
"""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from ciffnet.checks.image_quality import Quality
from ciffnet.runs import migrations, weights
from ciffnet.runs.folder import IMAGE_PROFILE, Run
from tfrecords_tools._support.errors import InputError

SAMPLE = 512
_FEWEST_FOR_A_LIMIT = 20  # images of the sample
_NEIGHBOURS = 5
_SKETCH_WIDTH = 1024
_ROUNDING = 1e-3  # A distance under this may be float16's alone.
_DEVIATION_FLOOR = 0.05  # of the mean deviation, so that a feature that hardly varied cannot decide alone
_LEAST_TEXTURE_DEVIATION = 0.1
_LEAST_WHITENED_VARIANCE = 0.5
# A limit is the sample's extreme percentile, times a margin. Without one, 1% of good images would fail it.
_PERCENTILE = 1
_DISTANCE_MARGIN = 1.25
_TEXTURE_MARGIN = 1.15
_SHARPNESS_MARGIN = 0.7
_CONTRAST_MARGIN = 0.25
_SIDE_MARGIN = 0.5
_LEAST_COLOUR_RATIO = 1.1


def sample_rows(table: pd.DataFrame) -> np.ndarray:
    """Rows of `splits.all_rows`, in equal parts from each class of each record set, as far as they go.

    Melanomas are rare and varied, so limits from a plain sample would reject them. Within a part, each
    patient gives one image before any gives two. The order is that of checksums, so names play no part.
    """
    rows = table.sort_values("jpeg_hash", kind="stable").drop_duplicates("jpeg_hash")
    for within in ["record_set", "target", "group"], ["record_set", "target"]:
        rows = rows.iloc[np.argsort(rows.groupby(within).cumcount().to_numpy(), kind="stable")]
    return np.sort(rows.index.to_numpy()[:SAMPLE])


class PixelProfile(NamedTuple):
    """What an image's own pixels must be like. It is the same for all folds and phases of a run.

    Fine-tuning can leave a backbone blind to all that is not skin, so textures are compared with the
    sample's, just as the vectors are.
    """

    measured_at: int  # the side at which `measure_quality` works
    least_sharpness: float
    least_contrast: float
    least_side: float  # the shorter one of the user's file
    whitening: np.ndarray  # a matrix, after which textures vary alike in all directions
    textures: np.ndarray  # the sample's, whitened
    furthest_texture: float
    colours: np.ndarray  # the sample's, as `_colour_points` gives them
    most_colour_ratio: float

    @classmethod
    def of(cls, measured_at: int, qualities: Sequence[Quality], sample: pd.DataFrame, size: int) -> Self:
        """`qualities` are those of the rows `sample`, and `size` is the model's."""
        sharpness, contrast, textures, colours = map(np.array, zip(*qualities, strict=True))
        least_sharpness = _SHARPNESS_MARGIN * float(np.percentile(sharpness, _PERCENTILE))
        sides = sample["original_side"][sample["original_side"] > 0]
        # A model that was trained on enlarged images is used to them.
        usual_side = min(size, float(np.percentile(sides, _PERCENTILE))) if len(sides) else size
        deviation = np.maximum(textures.std(axis=0), _LEAST_TEXTURE_DEVIATION)
        standardised = (textures - textures.mean(axis=0, dtype=float)) / deviation
        variances, axes = np.linalg.eigh(standardised.T @ standardised / len(textures))
        whitening = axes / np.sqrt(variances + _LEAST_WHITENED_VARIANCE) / deviation[:, None]
        textures = (textures @ whitening).astype(np.float32)
        points, group = _colour_points(colours), sample["group"].to_numpy()
        return cls(
            measured_at,
            least_sharpness if len(sample) >= _FEWEST_FOR_A_LIMIT else 0,
            _CONTRAST_MARGIN * float(np.percentile(contrast, _PERCENTILE)),
            _SIDE_MARGIN * usual_side,
            whitening,
            _anonymously_ordered(textures),
            _TEXTURE_MARGIN * _extreme(_to_other_patients(textures, sample)),
            _anonymously_ordered(points),
            max(_extreme(_colour_ratios(colours, points, group[:, None] == group)), _LEAST_COLOUR_RATIO),
        )

    def has_reversed_colours(self, colours: np.ndarray) -> np.ndarray:
        """Find the images that would be more like the sample's with red and blue swapped, or as negatives.

        Args:
            colours: Each image's `Quality.colours`.

        Returns:
            A boolean for each.
        """
        if not len(self.colours):
            return np.zeros(len(colours), bool)
        return _colour_ratios(colours, self.colours) > self.most_colour_ratio

    def has_other_texture(self, textures: np.ndarray) -> np.ndarray:
        return _to_nearest(textures @ self.whitening, self.textures) > self.furthest_texture


class ImageProfile(NamedTuple):
    """What a phase's training images were like.

    It holds no image, name or label, but it does hold a shortened vector of each image of a sample.

    Attributes:
        scale: For each feature, one over its deviation, with a random sign.
        sketches: The sample's vectors as `_sketch` shortens them.
        furthest: The distance beyond which an image is unlike them.
    """

    pixels: PixelProfile
    scale: np.ndarray
    sketches: np.ndarray
    furthest: float

    @classmethod
    def of(cls, pixels: PixelProfile, vectors: np.ndarray, sample: pd.DataFrame, fold: int) -> Self:
        """`vectors` are those of the rows `sample`, from the network that held `fold` out."""
        deviation = vectors.std(axis=0)
        signs = np.random.default_rng(0).choice([-1, 1], len(deviation))
        scale = (signs / (deviation + (_DEVIATION_FLOOR * deviation.mean() or 1))).astype(np.float32)
        sketches = _sketch(vectors, scale).astype(np.float16)
        distances = _as_if_unseen(_to_other_patients(sketches, sample), sample, fold)
        return cls(pixels, scale, _anonymously_ordered(sketches), _DISTANCE_MARGIN * _extreme(distances))

    def distances(self, vectors: np.ndarray) -> np.ndarray:
        """Each vector's mean distance to its nearest in the sample."""
        return _to_nearest(_sketch(vectors, self.scale), self.sketches)

    def save(self, path: Path) -> None:
        fields = self._asdict()
        pixels = fields.pop("pixels")._asdict()
        weights.save(path, {name: np.asarray(value) for name, value in (fields | pixels).items()})

    @classmethod
    def read(cls, run: Run, fold: int, phase: int) -> Self | None:
        """Read a phase's profile. It has none if it takes no images, or if an earlier release trained it."""
        path = run.phase(fold, phase) / IMAGE_PROFILE
        if not path.exists():
            return None
        try:
            stored = migrations.image_profile(
                {name: array if array.ndim else array.item() for name, array in weights.load(path).items()}
            )
            pixels = PixelProfile(**{name: stored[name] for name in PixelProfile._fields})
            return cls(pixels, stored["scale"], stored["sketches"], stored["furthest"])
        except (InputError, KeyError, TypeError):
            command = command_that_adds(run, {fold: phase})
            raise InputError(f"{path} is damaged. Delete it, and make it anew with: {command}") from None


def command_that_adds(run: Run, chosen: Mapping[int, int]) -> str:
    """The `train` command that gives these finished phases their profiles, and goes on to no others."""
    command, phases = f"ciffnet train --run {shlex.quote(str(run.path))}", set(chosen.values())
    if len(chosen) == len(run.folds) and len(phases) == 1:
        return command if phases == {run.phases[-1]} else f"{command} --phase {max(phases)}"
    return " && ".join(f"{command} --fold {fold} --phase {phase}" for fold, phase in chosen.items())


def _sketch(vectors: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Vectors of unit length and at most `_SKETCH_WIDTH` values, with nearly the angles of the whole ones.

    The inverse sinh damps single large features, which advanced melanomas have. Adding up features that
    have random signs is the count sketch of Charikar et al. (2002).
    """
    values = np.arcsinh(vectors.astype(np.float32, copy=False) * scale)
    sketches = values[:, :_SKETCH_WIDTH].copy()
    for start in range(_SKETCH_WIDTH, values.shape[1], _SKETCH_WIDTH):
        part = values[:, start : start + _SKETCH_WIDTH]
        sketches[:, : part.shape[1]] += part
    return np.asarray(sketches / np.maximum(np.linalg.norm(sketches, axis=1, keepdims=True), 1e-12))


def _colour_points(colours: np.ndarray) -> np.ndarray:
    """Brightness, red less green and green less blue: of the frame, and of how its centre differs from it."""
    frame, centre = colours[:, 0], colours[:, 1]
    axes = np.array([[0.1, 0.1, 0.1], [1, -1, 0], [0, 1, -1]]).T  # Exposure varies more than hue does.
    return np.hstack([frame @ axes, 2 * (centre - frame) @ axes])


def _colour_ratios(colours: np.ndarray, sample: np.ndarray, left_out: np.ndarray | None = None) -> np.ndarray:
    """How many times nearer to the sample each image would be, if its colours were reversed in either way."""
    as_given, swapped, negative = (
        _to_nearest(_colour_points(form), sample, left_out).clip(max=1e6) + 1
        for form in (colours, colours[..., ::-1], 255 - colours)
    )
    return np.asarray(as_given / np.minimum(swapped, negative))


def _anonymously_ordered(points: np.ndarray) -> np.ndarray:
    """Sort points by their first values, which tells nothing of the rows that they came from."""
    return np.asarray(points[np.argsort(points[:, 0], kind="stable")])


def _to_other_patients(points: np.ndarray, sample: pd.DataFrame) -> np.ndarray:
    """A new patient has no siblings in the sample, so these must not count as neighbours here."""
    group = sample["group"].to_numpy()
    return _to_nearest(points, points, left_out=group[:, None] == group)


def _extreme(distances: np.ndarray) -> float:
    """Return a high percentile, or infinity if the sample is too small or too uniform to set a limit."""
    known = distances[np.isfinite(distances)]
    if len(known) < _FEWEST_FOR_A_LIMIT:
        return np.inf
    extreme = float(np.percentile(known, 100 - _PERCENTILE))
    return extreme if extreme > _ROUNDING else np.inf


def _to_nearest(points: np.ndarray, sample: np.ndarray, left_out: np.ndarray | None = None) -> np.ndarray:
    ours, theirs = points.astype(np.float32, copy=False), sample.astype(np.float32)
    squares = np.square(ours).sum(axis=1)[:, None] + np.square(theirs).sum(axis=1) - 2 * ours @ theirs.T
    if left_out is not None:
        squares[left_out] = np.inf
    count = min(_NEIGHBOURS, len(theirs))
    nearest = np.partition(squares, count - 1, axis=1)[:, :count]
    return np.asarray(np.sqrt(np.maximum(nearest, 0)).mean(axis=1))


def _as_if_unseen(distances: np.ndarray, sample: pd.DataFrame, fold: int) -> np.ndarray:
    """Scale the training images' distances up to the held-out ones' median, since training shrinks them."""
    own = (sample["record_set"] == 0).to_numpy() & np.isfinite(distances)
    held_out = own & (sample["fold"] == fold).to_numpy()
    trained = own & ~held_out
    if min(held_out.sum(), trained.sum()) < _FEWEST_FOR_A_LIMIT or not np.median(distances[trained]):
        return distances
    stretch = max(np.median(distances[held_out]) / np.median(distances[trained]), 1)
    return np.where(held_out, distances, stretch * distances)
