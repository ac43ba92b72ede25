import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pydicom
import pytest
from PIL import Image

from tests.making import P3, SRGB, icc_profile, linear_light
from tfrecords_tools.images import pixels


def saved(image, kind, **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def square(data, geometry="squash"):
    return np.asarray(pixels.square(data, 16, geometry)).astype(int)


def deep_png(colour):
    """A 16-bit RGB PNG, which Pillow cannot write."""
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", 4, 4, 16, 2, 0, 0, 0),
        b"IDAT": zlib.compress((b"\0" + struct.pack(">3H", *colour) * 4) * 4),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in chunks.items()
    )


def dicom(array, tag, bits, jpeg=None):
    dataset, buffer = pydicom.Dataset(), io.BytesIO()
    dataset.SOPClassUID, dataset.SOPInstanceUID = pydicom.uid.VLPhotographicImageStorage, "1.2.3"
    dataset.set_pixel_data(np.asarray(array), "RGB" if jpeg else tag, bits)
    if jpeg:
        dataset.PhotometricInterpretation = tag
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.JPEGBaseline8Bit
        dataset.PixelData = pydicom.encaps.encapsulate([jpeg])
        dataset["PixelData"].is_undefined_length = True
    dataset.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()


def unmarked(jpeg):
    """The JPEG without its first segment, the JFIF or Adobe marker."""
    return jpeg[:2] + jpeg[4 + int.from_bytes(jpeg[4:6]) :]


COLOUR = Image.new("RGB", (40, 30), (204, 102, 51))


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (saved(COLOUR, "BMP"), (204, 102, 51)),
        (saved(COLOUR.convert("RGBA"), "PNG"), (204, 102, 51)),
        (saved(COLOUR.convert("P"), "PNG"), (204, 102, 51)),
        (saved(COLOUR.convert("CMYK"), "JPEG"), (204, 102, 51)),
        (saved(Image.new("L", (40, 30), 90), "JPEG"), (90, 90, 90)),
        (saved(Image.new("I;16", (40, 30), 90 * 257), "PNG"), (90, 90, 90)),
        (saved(Image.new("I;16", (40, 30), 190 * 16), "PNG"), (11, 11, 11)),
        (saved(Image.new("I;16B", (40, 30), 190 * 16), "TIFF"), (11, 11, 11)),
        (deep_png((204 * 16, 102 * 16, 51 * 16)), (12, 6, 3)),
        (deep_png((204 * 257, 102 * 257, 51 * 257)), (204, 102, 51)),
        (saved(COLOUR, "TIFF", compression="tiff_lzw"), (204, 102, 51)),
    ],
    ids=[
        "bmp",
        "rgba",
        "palette",
        "cmyk",
        "grey",
        "16-bit",
        "dark 16-bit",
        "dark 16-bit tiff",
        "dark 48-bit",
        "48-bit",
        "lzw",
    ],
)
def test_modes(data, colour):
    assert np.abs(square(data) - colour).max() <= 2


@pytest.mark.parametrize(
    ("tag", "jpeg"),
    [
        ("YBR_FULL_422", saved(COLOUR, "JPEG", subsampling=1)),
        ("RGB", saved(COLOUR, "JPEG")),
        ("RGB", unmarked(saved(COLOUR, "JPEG", subsampling=0))),
        ("RGB", unmarked(saved(COLOUR, "JPEG", keep_rgb=True))),
        ("YBR_FULL", saved(COLOUR, "JPEG", keep_rgb=True)),
    ],
    ids=["ycbcr", "jfif as rgb", "bare ycbcr as rgb", "bare rgb", "rgb as ycbcr"],
)
def test_a_dicom_has_its_jpegs_colours(tag, jpeg):
    assert np.abs(square(dicom(COLOUR, tag, 8, jpeg)) - (204, 102, 51)).max() <= 2


@pytest.mark.parametrize("tag", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize(
    ("kind", "bits", "used", "lowest"),
    [("i1", 8, 8, -128), ("i2", 12, 12, -2048), ("i2", 16, 16, -32768), ("u2", 12, 12, 0), ("u2", 16, 16, 0)],
)
def test_a_grey_dicom_runs_from_black_to_white(tag, kind, bits, used, lowest):
    ramp = np.arange(256).reshape(16, 16)
    found = pixels.load(dicom(((ramp << used - 8) + lowest).astype(kind), tag, bits), 16)[0]
    assert np.array_equal(np.asarray(found)[..., 0], ramp if tag == "MONOCHROME2" else 255 - ramp)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "DICOM"])
def test_a_colour_profile_is_applied(kind):
    data = saved(COLOUR, kind.replace("DICOM", "PNG"), icc_profile=icc_profile())
    if kind == "DICOM":
        dataset, buffer = pydicom.dcmread(io.BytesIO(dicom(COLOUR, "RGB", 8))), io.BytesIO()
        dataset.ICCProfile = icc_profile()
        dataset.save_as(buffer)
        data = buffer.getvalue()
    wanted = linear_light(np.array([204, 102, 51]) / 255) @ P3 @ np.linalg.inv(SRGB)
    levels = np.interp(wanted, linear_light(np.arange(256) / 255), np.arange(256))
    assert levels[0] > 215 and np.abs(square(data) - levels).max() <= 3


def test_a_phones_wide_gamut_file_gives_the_pixels_of_its_srgb_one():
    folder = Path(__file__).parents[1] / "cases/colour"
    plain, wide = (square((folder / name).read_bytes()) for name in ("srgb.jpg", "wide-gamut.jpg"))
    assert np.abs(plain - wide).max() <= 3


def test_an_srgb_profile_changes_no_pixel_and_a_damaged_one_is_refused():
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8))
    assert np.array_equal(square(saved(noise, "PNG", icc_profile=icc_profile(SRGB, "table"))), noise)
    with pytest.raises(ValueError, match="colour profile is damaged"):
        square(saved(noise, "PNG", icc_profile=b"not a profile"))


def test_a_tiff_of_several_pictures_is_refused():
    with pytest.raises(ValueError, match="several pictures"):
        square(saved(COLOUR, "TIFF", save_all=True, append_images=[COLOUR]))


def test_dicom_converted_in_strips_equals_pydicoms_own_rgb():
    dataset, buffer = pydicom.Dataset(), io.BytesIO()
    dataset.SOPClassUID, dataset.SOPInstanceUID = pydicom.uid.VLPhotographicImageStorage, "1.2.3"
    dataset.set_pixel_data(np.random.default_rng(0).integers(0, 256, (33, 20, 3), np.uint8), "YBR_FULL", 8)
    dataset.save_as(buffer, enforce_file_format=True)
    assert np.array_equal(pixels.load(buffer.getvalue(), 16)[0], dataset.pixel_array)


@pytest.mark.parametrize("kind", ["JPEG", "TIFF", "WEBP", "PNG"])
def test_exif_orientation_is_applied(kind):
    array, exif = np.zeros((64, 128, 3), np.uint8), Image.Exif()
    array[:, :64], exif[0x0112] = 255, 6  # a quarter turn clockwise brings the left half to the top
    found = square(saved(Image.fromarray(array), kind, exif=exif))
    assert found[:6].min() > 240 and found[10:].max() < 15


def test_crop_keeps_the_centre_and_squash_the_frame():
    array = np.zeros((100, 300, 3), np.uint8)
    array[:, 80:220] = 255
    data = saved(Image.fromarray(array), "PNG")
    assert square(data, "crop").min() == 255
    assert square(data)[:, 0].max() == 0


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_100_megapixels_work_and_160_are_refused():
    assert np.abs(square(saved(Image.new("L", (10_000, 10_000), 90), "JPEG")) - 90).max() <= 1
    with pytest.raises(ValueError, match="over the limit of 150 megapixels"):
        square(saved(Image.new("1", (16_000, 10_000)), "PNG"))
