"""The one path from a user's image file to the square JPEG that models see."""

import io
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from PIL import ExifTags, Image, ImageOps

from tfrecords_tools import limits
from tfrecords_tools.images import colour

Geometry = Literal["crop", "squash"]
Reserve = Callable[[int], object]
Box = tuple[float, float, float, float]
Loaded = tuple[Image.Image, Box]
JPEG_QUALITY = 95
_BYTES_PER_PIXEL = 16  # Pillow stores 4, and decoding, turning and converting make copies.
_COEFFICIENT_BYTES = 2  # A progressive JPEG's decoder holds these for each sample of the full image.
_STRIP_ROWS = 16


def load(data: bytes, at_least: int, reserve: Reserve = lambda amount: None) -> Loaded:
    """Decode to upright 8-bit RGB. A JPEG is decoded at a reduced size whose sides are `at_least` long.

    Also return the box that the frame fills: a reduced JPEG's last row and column may be partial.
    `reserve` is called once before decoding, with the bytes of memory that decoding may need.
    """
    if _is_dicom(data):
        image = _dicom(data, reserve)
        reduced = None
    else:
        image = _open(data)
        _check_size(*image.size)
        coefficients = math.prod(image.size) * len(image.getbands()) if "progressive" in image.info else 0
        reduced = image.draft("RGB", (at_least, at_least))
        reserve(_BYTES_PER_PIXEL * math.prod(image.size) + _COEFFICIENT_BYTES * coefficients)
        if _is_deep_grey(image):
            image = _shallow_grey(image)
    stored = image.size
    upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    if not upright:
        image = ImageOps.exif_transpose(image)
    image = _as_rgb(image)
    if reduced and upright and stored == image.size:
        return image, reduced[1]
    return image, (0, 0, *image.size)


def shorter_side(data: bytes) -> int:
    """Of the picture as the file holds it, from the header alone."""
    if not _is_dicom(data):
        return min(_open(data).size)
    import pydicom

    dataset = pydicom.dcmread(io.BytesIO(data), stop_before_pixels=True)
    return int(min(dataset.Columns, dataset.Rows))


def _is_dicom(data: bytes) -> bool:
    return data[128:132] == b"DICM"


def eight_bit_rgb(image: Image.Image) -> Image.Image:
    """What `load` would make of a file of this picture, which is in memory."""
    if _is_deep_grey(image):
        return _as_rgb(_shallow_grey(image))
    return _as_rgb(ImageOps.exif_transpose(image))


def from_array(array: np.ndarray) -> Image.Image:
    """The picture of 8- or 16-bit samples, of shape (height, width), or with 1, 3 or 4 channels last."""
    if array.ndim == 3 and array.shape[-1] in (1, 4):
        array = array[..., 0] if array.shape[-1] == 1 else array[..., :3]  # A file's alpha is dropped too.
    has_shape = array.size and (array.ndim == 2 or array.shape[2:] == (3,))
    if not has_shape or array.dtype.kind != "u" or array.itemsize > 2:
        raise ValueError(
            f"it is {array.dtype} of shape {array.shape}, and must be uint8 from 0 to 255 or uint16, of "
            "shape (height, width, 3) or (height, width); give several grey images as a list"
        )
    return _as_rgb(Image.fromarray(_eight_bits(array, 8 * array.itemsize)))


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "RGB":
        return image
    if image.mode in ("CMYK", "L"):  # A profile for these modes must be applied before they become RGB.
        image = colour.in_srgb(image)
    return image.convert("RGBA" if image.mode == "P" else "RGB").convert("RGB")


def square(data: bytes, size: int, geometry: Geometry, reserve: Reserve = lambda amount: None) -> Image.Image:
    """Decode an image, resize it, and convert its colours to sRGB.

    Args:
        data: The file's bytes.
        size: The side of the result.
        geometry: Whether to keep the centre square, or to squash the whole frame.
        reserve: As in `load`.

    Returns:
        An RGB image.
    """
    return colour.in_srgb(resize(*load(data, size, reserve), size, geometry))


def resize(image: Image.Image, frame: Box, size: int, geometry: Geometry) -> Image.Image:
    width, height = frame[2:]
    if geometry == "crop":
        across = down = min(width, height)
    else:
        across, down = width, height
    left, top = (width - across) / 2, (height - down) / 2
    # One axis at a time: Pillow rounds after each, and its versions differ in which they take first.
    image = image.resize(
        (size, image.height), Image.Resampling.BICUBIC, (left, 0, left + across, image.height)
    )
    return image.resize((size, size), Image.Resampling.BICUBIC, (0, top, size, top + down))


def encode(image: Image.Image) -> bytes:
    """JPEG bytes that depend on the pixels alone, with colour at full resolution."""
    buffer = io.BytesIO()
    image.info.clear()
    image.save(buffer, "JPEG", quality=JPEG_QUALITY, subsampling=0)
    return buffer.getvalue()


def _open(data: bytes) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data), formats=["JPEG", "PNG", "BMP", "TIFF", "WEBP"])
    except Image.UnidentifiedImageError:
        raise ValueError("not a JPEG, PNG, BMP, TIFF, WebP or DICOM image") from None
    except Image.DecompressionBombError:
        raise ValueError(f"over the limit of {limits.IMAGE_PIXELS // 10**6} megapixels") from None
    if image.format in ("TIFF", "WEBP") and getattr(image, "n_frames", 1) > 1:
        raise ValueError(f"a {image.format} file with several pictures; save the right one alone")
    image.decodermaxblock = len(data)  # one call to the decoder, so that threads rarely wait for each other
    return image


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def _shallow_grey(image: Image.Image) -> Image.Image:
    """Scale 16-bit grey to 8 bits, since Pillow would clip it. Pillow scales 16-bit colour itself."""
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers; save it with 8 or 16 bits")
    array = np.asarray(ImageOps.exif_transpose(image))
    if array.min() < 0 or array.max() >= 1 << 16:
        raise ValueError("its pixels are negative or over 16 bits; save it with 8 or 16 bits")
    stated = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))  # A TIFF may have 12.
    return Image.fromarray(_eight_bits(array, min(stated[0], 16)))


def _eight_bits(array: np.ndarray, bits: int) -> np.ndarray:
    """Scale samples by the depth that their file states, so that a dark image stays dark."""
    signed = array.dtype.kind == "i" and array.itemsize <= 2
    if bits > 8:
        array = array >> (bits - 8)
    array = array.astype(np.uint8, copy=False)
    return array + np.uint8(128) if signed else array  # The sum wraps, which takes -128 to 0.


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
    image = None
    if dataset.file_meta.TransferSyntaxUID == pydicom.uid.JPEGBaseline8Bit and dataset.SamplesPerPixel == 3:
        jpeg = _open(next(pydicom.encaps.generate_frames(dataset.PixelData, number_of_frames=1)))
        has_stated_size = jpeg.size == (dataset.Columns, dataset.Rows)
        if has_stated_size and _overrules(jpeg, dataset.PhotometricInterpretation):
            image = Image.fromarray(np.asarray(jpeg))
    image = image or _decode_dicom(dataset)
    image.info["icc_profile"] = dataset.get("ICCProfile")
    return image


def _decode_dicom(dataset: Any) -> Image.Image:
    import pydicom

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
    array = _eight_bits(array, bits)
    return Image.fromarray(255 - array if dataset.PhotometricInterpretation == "MONOCHROME1" else array)


def _overrules(jpeg: Any, tag: str) -> bool:
    """Whether the JPEG in a DICOM shows its own colour space, which pydicom would take from the `tag`.

    An Adobe marker or components named R, G and B state it. JFIF implies YCbCr, and so do components
    that are compressed unalike.
    """
    unalike = len({component[1:] for component in jpeg.layer}) > 1
    stated = "adobe_transform" in jpeg.info or bytes(component[0] for component in jpeg.layer) == b"RGB"
    return stated or (tag == "RGB" and ("jfif" in jpeg.info or unalike))
