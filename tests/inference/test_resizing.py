import io

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageCms

from ciffnet.inference.saved_model.jpeg import as_stored
from tests.making import P3, SRGB, icc_profile
from tfrecords_tools.images import pixels


@pytest.mark.parametrize("geometry", ["crop", "squash"])
def test_the_graph_gives_the_very_pixels_of_prepare(geometry):
    rng, graph = (
        np.random.default_rng(0),
        tf.function(lambda jpeg: as_stored(jpeg, 48, geometry), autograph=False),
    )
    for number, sides in enumerate(
        [(48, 48), (20, 31), (95, 70), (131, 97), (203, 399), (1001, 803), (640, 480)]
    ):
        coarse = Image.fromarray(rng.integers(0, 256, (19, 23, 3), np.uint8)).resize(sides, Image.NEAREST)
        file = io.BytesIO()
        coarse.convert("L" if number == 2 else "RGB").save(
            file, "PNG" if number == 3 else "JPEG", subsampling=number % 3
        )
        stored = pixels.encode(pixels.square(file.getvalue(), 48, geometry))
        np.testing.assert_array_equal(
            graph(tf.constant(file.getvalue())), tf.io.decode_jpeg(stored), str(sides)
        )


@pytest.fixture(scope="module")
def graph():
    spec = tf.TensorSpec([], tf.string)
    return tf.function(lambda jpeg: as_stored(jpeg, 48, "crop"), input_signature=[spec], autograph=False)


def photograph(**options):
    colours = np.random.default_rng(0).integers(0, 256, (19, 23, 3), np.uint8)
    Image.fromarray(colours).resize((301, 203)).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def assert_as_prepare(graph, jpeg):
    stored = pixels.encode(pixels.square(jpeg, 48, "crop"))
    np.testing.assert_array_equal(graph(jpeg), tf.io.decode_jpeg(stored))


@pytest.mark.parametrize("orientation", range(9))
@pytest.mark.parametrize("byte_order", "<>")
def test_the_graph_turns_an_image_as_prepare_does(graph, orientation, byte_order):
    exif = Image.Exif()
    exif.endian, exif[0x010F], exif[0x0112] = byte_order, "a camera", orientation
    assert_as_prepare(graph, photograph(exif=exif))


def test_the_graph_reads_an_orientation_in_xmp(graph):
    jpeg = photograph(xmp=b'<rdf:Description tiff:Orientation="6"/>')
    assert_as_prepare(graph, jpeg)
    assert not np.array_equal(graph(jpeg), graph(photograph()))


@pytest.mark.parametrize("curve", ["formula", "table", "gamma"])
@pytest.mark.parametrize("primaries", [P3, SRGB], ids=["P3", "sRGB"])
def test_the_graph_converts_colours_as_prepare_does(graph, primaries, curve):
    assert_as_prepare(graph, photograph(icc_profile=icc_profile(primaries, curve)))


def test_the_graph_refuses_a_profile_that_it_cannot_apply(graph):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB")).tobytes()
    with pytest.raises(tf.errors.InvalidArgumentError, match="colour profile"):
        graph(photograph(icc_profile=profile))
