"""The one path from a user's image file to the square JPEG that models see."""

import io
import math
from collections.abc import Callable
from typing import Literal

import numpy as np
from PIL import Image, ImageOps

from tfrecords_tools import limits

Geometry = Literal["crop", "squash"]
Reserve = Callable[[int], object]
JPEG_QUALITY = 95
_BYTES_PER_PIXEL = 16  # Pillow stores 4, and decoding, turning and converting make copies.
_COEFFICIENT_BYTES = 2  # A progressive JPEG's decoder holds these for each sample of the full image.
_STRIP_ROWS = 16


def load(
    data: bytes, at_least: int, reserve: Reserve = lambda amount: None
) -> tuple[Image.Image, tuple[float, float, float, float]]:
    """Decode to upright 8-bit RGB. A JPEG is decoded at a reduced size whose sides are `at_least` long.

    Also return the box that the frame fills: a reduced JPEG's last row and column may be partial.
    `reserve` is called once before decoding, with the bytes of memory that decoding may need.
    """
    if data[128:132] == b"DICM":
        image, reduced = _dicom(data, reserve), None
    else:
        image = _open(data)
        _check_size(*image.size)
        coefficients = math.prod(image.size) * len(image.getbands()) if "progressive" in image.info else 0
        reduced = image.draft("RGB", (at_least, at_least))
        reserve(_BYTES_PER_PIXEL * math.prod(image.size) + _COEFFICIENT_BYTES * coefficients)
    stored = image.size
    upright = image.getexif().get(0x0112, 1) == 1
    if not upright:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode != "RGB":
        image = image.convert("RGBA" if image.mode == "P" else "RGB").convert("RGB")
    if reduced and upright and stored == image.size:
        return image, reduced[1]
    return image, (0, 0, *image.size)


def square(data: bytes, size: int, geometry: Geometry, reserve: Reserve = lambda amount: None) -> Image.Image:
    image, (_, _, width, height) = load(data, size, reserve)
    across, down = (min(width, height),) * 2 if geometry == "crop" else (width, height)
    left, top = (width - across) / 2, (height - down) / 2
    return image.resize((size, size), Image.Resampling.BICUBIC, (left, top, left + across, top + down))


def encode(image: Image.Image) -> bytes:
    """JPEG bytes that depend on the pixels alone, with colour at full resolution."""
    buffer = io.BytesIO()
    image.info.clear()
    image.save(buffer, "JPEG", quality=JPEG_QUALITY, subsampling=0)
    return buffer.getvalue()


def _open(data: bytes) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data), formats=["JPEG", "PNG", "BMP"])
    except Image.UnidentifiedImageError:
        raise ValueError("not a JPEG, PNG, BMP or DICOM image") from None
    except Image.DecompressionBombError:
        raise ValueError(f"over the limit of {limits.IMAGE_PIXELS // 10**6} megapixels") from None
    image.decodermaxblock = len(data)  # one call to the decoder, so that threads rarely wait for each other
    return image


def _check_size(*sides: int) -> None:
    if math.prod(sides) > limits.IMAGE_PIXELS:
        raise ValueError(
            f"{sides[0]}x{sides[1]} is over the limit of {limits.IMAGE_PIXELS // 10**6} megapixels"
        )


def _dicom(data: bytes, reserve: Reserve) -> Image.Image:
    import pydicom

    dataset = pydicom.dcmread(io.BytesIO(data))
    if int(dataset.get("NumberOfFrames") or 1) > 1:
        raise ValueError("a DICOM with several frames")
    _check_size(dataset.Columns, dataset.Rows)
    reserve(_BYTES_PER_PIXEL * dataset.Columns * dataset.Rows)
    decoder = pydicom.pixels.get_decoder(dataset.file_meta.TransferSyntaxUID)
    array, decoded = decoder.as_array(dataset, raw=True)
    if decoded["photometric_interpretation"] in ("YBR_FULL", "YBR_FULL_422"):
        # pydicom converts through copies in float32, which for a whole image would be most of the memory.
        for strip in np.split(array, range(_STRIP_ROWS, len(array), _STRIP_ROWS)):
            strip[:] = pydicom.pixels.convert_color_space(strip, "YBR_FULL", "RGB")
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        array = pydicom.pixels.apply_color_lut(array, dataset)
        bits = 8 * array.itemsize
    else:
        bits = dataset.BitsStored
    array >>= max(bits - 8, 0)
    array = array.astype(np.uint8, copy=False)
    return Image.fromarray(255 - array if dataset.PhotometricInterpretation == "MONOCHROME1" else array)
