import io

import numpy as np
import pydicom
import pytest
from PIL import Image

from tfrecords_tools import pixels


def saved(image, kind, **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def square(data, geometry="squash"):
    return np.asarray(pixels.square(data, 16, geometry)).astype(int)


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
    ],
    ids=["bmp", "rgba", "palette", "cmyk", "grey", "16-bit"],
)
def test_modes(data, colour):
    assert np.abs(square(data) - colour).max() <= 2


def test_dicom_in_ybr_has_the_jpegs_colours():
    dataset, buffer = pydicom.Dataset(), io.BytesIO()
    dataset.SOPClassUID, dataset.SOPInstanceUID = pydicom.uid.VLPhotographicImageStorage, "1.2.3"
    dataset.set_pixel_data(np.asarray(COLOUR), "RGB", 8)
    dataset.PhotometricInterpretation = "YBR_FULL_422"
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.JPEGBaseline8Bit
    dataset.PixelData = pydicom.encaps.encapsulate([saved(COLOUR, "JPEG", subsampling=1)])
    dataset["PixelData"].is_undefined_length = True
    dataset.save_as(buffer, enforce_file_format=True)
    assert np.abs(square(buffer.getvalue()) - (204, 102, 51)).max() <= 2


def test_dicom_converted_in_strips_equals_pydicoms_own_rgb():
    dataset, buffer = pydicom.Dataset(), io.BytesIO()
    dataset.SOPClassUID, dataset.SOPInstanceUID = pydicom.uid.VLPhotographicImageStorage, "1.2.3"
    dataset.set_pixel_data(np.random.default_rng(0).integers(0, 256, (33, 20, 3), np.uint8), "YBR_FULL", 8)
    dataset.save_as(buffer, enforce_file_format=True)
    assert np.array_equal(pixels.load(buffer.getvalue(), 16)[0], dataset.pixel_array)


def test_exif_orientation_is_applied():
    array, exif = np.zeros((64, 128, 3), np.uint8), Image.Exif()
    array[:, :64], exif[0x0112] = 255, 6  # a quarter turn clockwise brings the left half to the top
    found = square(saved(Image.fromarray(array), "JPEG", exif=exif))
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
