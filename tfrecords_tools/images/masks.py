"""Lesion masks: each is matched to its image, and given that image's geometry."""

import io
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from tfrecords_tools._support.errors import InputError
from tfrecords_tools.images import pixels, sources, staging
from tfrecords_tools.images.sources import ImageFile
from tfrecords_tools.names import MASK_SUFFIXES, without_mask_suffix

_MOST_GREY = 0.5  # the share of a mask that may be neither dark nor bright, as its soft edge is
_ASPECT_TOLERANCE = 0.03


def match(
    names: Sequence[str], images: Sequence[ImageFile | None], files: Sequence[ImageFile]
) -> list[ImageFile | None]:
    """Each name's mask, or None. Where images and masks share a folder, an image is not its own mask."""
    image_identities = {_identity(image) for image in images if image}
    others = [file for file in files if _identity(file) not in image_identities]
    plain = sources.match(names, others, "--masks")
    named_as_images = set(plain)
    others = [file for file in others if file not in named_as_images]
    by_suffix = [_with_suffix(names, others, suffix) for suffix in MASK_SUFFIXES]
    found = [
        (_the_one(name, suffixed) or unsuffixed) if image else None
        for name, image, unsuffixed, *suffixed in zip(names, images, plain, *by_suffix, strict=True)
    ]
    if not any(found):
        raise InputError(
            f"None of the {len(files):,} files in --masks is named after an image, such as {names[0]}. "
            f"A mask has its image's name, alone or with one of _{', _'.join(MASK_SUFFIXES)}."
        )
    return found


def _with_suffix(names: Sequence[str], files: Sequence[ImageFile], suffix: str) -> list[ImageFile | None]:
    called = {file: name for file in files if (name := without_mask_suffix(str(file.path), suffix))}
    return sources.match(names, list(called), "--masks", list(called.values()))


def _the_one(name: str, candidates: Sequence[ImageFile | None]) -> ImageFile | None:
    """An image's mask, among those that were found under each suffix."""
    masks = [file for file in candidates if file]
    for other in masks[1:]:
        if not sources.identical(masks[0], other):
            raise InputError(
                f"In --masks, the mask of {name} could be {masks[0].path} or {other.path}, which differ. "
                "Remove one of them."
            )
    return masks[0] if masks else None


def _identity(file: ImageFile) -> tuple[str, int, int]:
    """What is the same for one file, whether it was found under --images or under --masks."""
    return file.path.name, file.size, file.stamp


def stage(
    masks: Sequence[ImageFile],
    images: Sequence[ImageFile],
    size: int,
    geometry: pixels.Geometry,
    folder: Path,
) -> list[staging.Staged]:
    """Resize each mask as its image in `images` is resized."""
    image_of = dict(zip(masks, images, strict=True))

    def convert(mask: ImageFile) -> staging.Converted:
        try:
            staging.check_file_size(mask)
            # Squashing takes a mask of any shape to the same square as its image, but cropping does not.
            image_frame = _frame(image_of[mask]) if geometry == "crop" else None
            with staging.decoding() as reserve:
                picture, frame = pixels.load(mask.read(), size, reserve)
                if image_frame:
                    _check_proportions(frame, image_frame)
                return staging.Converted(_encode(pixels.resize(_lesion(picture), frame, size, geometry)))
        except Exception as error:  # Decoders raise all kinds, and each is reported under its file's name.
            return staging.Converted(fault=f"its mask {mask.path.name}: {error}")

    return staging.stage_with(convert, (size, geometry, "masks"), masks, folder, "Resizing masks")


def _frame(image: ImageFile) -> pixels.Box:
    """An image's upright frame, at the smallest scale at which it can be decoded."""
    with staging.decoding() as reserve:
        return pixels.load(image.read(), 1, reserve)[1]


def _check_proportions(mask_frame: pixels.Box, image_frame: pixels.Box) -> None:
    mask_width, mask_height = mask_frame[2:]
    image_width, image_height = image_frame[2:]
    if not math.isclose(mask_width / mask_height, image_width / image_height, rel_tol=_ASPECT_TOLERANCE):
        raise ValueError(
            "it has other proportions than its image, so a crop would not fit. Use --geometry squash"
        )


def _lesion(picture: Image.Image) -> Image.Image:
    """A grey image that is 255 in the lesion and 0 elsewhere, whatever colour or value marks the lesion."""
    values = np.asarray(picture).max(axis=-1)
    brightest = int(values.max())
    if np.mean((values > 0.1 * brightest) & (values < 0.98 * brightest)) > _MOST_GREY:
        raise ValueError("it looks like a photograph. A mask is bright in the lesion and black elsewhere")
    return Image.fromarray(np.where(values > brightest // 2, np.uint8(255), np.uint8(0)))


def _encode(resized: Image.Image) -> bytes:
    """A PNG of 0 and 255 alone, without the grey that resizing leaves at the lesion's edge."""
    buffer = io.BytesIO()
    resized.point(lambda value: 255 if value > 127 else 0).save(buffer, "PNG")
    return buffer.getvalue()
