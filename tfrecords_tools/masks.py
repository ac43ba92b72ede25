"""Lesion masks: each is matched to its image, and given that image's geometry."""

import io
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from ciffnet_support.errors import InputError
from tfrecords_tools import limits, pixels, sources, staging
from tfrecords_tools.names import FORMATS
from tfrecords_tools.sources import ImageFile

_SUFFIX = "_segmentation"
_MOST_GREY = 0.5  # the share of a mask that may be neither dark nor bright, as its soft edge is
_ASPECT_TOLERANCE = 0.03


def match(
    names: Sequence[str], images: Sequence[ImageFile | None], files: Sequence[ImageFile]
) -> list[ImageFile | None]:
    """Each name's mask, or None. Where images and masks share a folder, an image is not its own mask."""
    stems = [name.rpartition(".")[0] if name.lower().endswith(FORMATS) else name for name in names]
    suffixed = sources.match([stem + _SUFFIX for stem in stems], files)
    own = {(image.path.name, image.size, image.stamp) for image in images if image}
    plain = sources.match(stems, [one for one in files if (one.path.name, one.size, one.stamp) not in own])
    found = [
        image and (first or second) for image, first, second in zip(images, suffixed, plain, strict=True)
    ]
    if not any(found):
        raise InputError(
            f"None of the {len(files):,} files in --masks is named as {stems[0]} or {stems[0]}{_SUFFIX} is."
        )
    return found


def stage(
    masks: Sequence[ImageFile],
    images: Sequence[ImageFile],
    size: int,
    geometry: pixels.Geometry,
    folder: Path,
) -> list[staging.Staged]:
    image_of = dict(zip(masks, images, strict=True))

    def convert(mask: ImageFile) -> tuple[bytes, str, str]:
        try:
            if mask.size > limits.IMAGE_BYTES:
                raise ValueError(f"over the limit of {limits.IMAGE_BYTES >> 20} MiB for a file")
            with staging.decoding() as reserve:
                # Squashing takes a mask of any shape to the same square as its image.
                shape = pixels.load(image_of[mask].read(), 1, reserve)[1][2:] if geometry == "crop" else None
            with staging.decoding() as reserve:
                return _square(pixels.load(mask.read(), size, reserve), shape, size, geometry), "", ""
        except Exception as error:  # decoders raise all kinds; each is reported under its file's name
            return b"", "", f"its mask {mask.path.name}: {error or type(error).__name__}"

    return staging.stage_with(convert, (size, geometry, "masks"), masks, folder, "Resizing masks")


def _square(
    loaded: pixels.Loaded, shape: Sequence[float] | None, size: int, geometry: pixels.Geometry
) -> bytes:
    """A PNG that is 255 in the lesion and 0 elsewhere, whatever colour or value marks the lesion."""
    image, box = loaded
    if shape and not math.isclose(box[2] / box[3], shape[0] / shape[1], rel_tol=_ASPECT_TOLERANCE):
        raise ValueError(
            "it has other proportions than its image, so a crop would not fit. Use --geometry squash"
        )
    values = np.asarray(image).max(axis=-1)
    brightest = int(values.max())
    if np.mean((values > 0.1 * brightest) & (values < 0.98 * brightest)) > _MOST_GREY:
        raise ValueError("it looks like a photograph. A mask is bright in the lesion and black elsewhere")
    lesion = Image.fromarray((values > brightest // 2) * np.uint8(255))
    buffer = io.BytesIO()
    pixels.resize(lesion, box, size, geometry).point(lambda value: 255 * (value > 127)).save(buffer, "PNG")
    return buffer.getvalue()
