import io

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from PIL import Image
from scipy.ndimage import affine_transform

from ciffnet import api
from ciffnet.config import Config
from ciffnet.data import augmentation
from ciffnet.data.augmentation import warp
from ciffnet.data.loading import CHECKSUM_BITS, Images
from ciffnet.data.siblings import BLACK
from tests.making import make_records
from tfrecords_tools.records import Records


@pytest.fixture
def images(cohort):
    return Images([Records(cohort / "records")], Config())


def take(images, row, views):
    return images.take(np.full(len(views), row), np.array(views))


def test_the_first_eight_views_are_the_flips_and_quarter_turns(images):
    plain = take(images, 3, [0])[0]
    assert np.abs(plain - np.asarray(Image.open(io.BytesIO(images.sets[0].jpeg(3))))).mean() < 2
    expected = {np.rot90(side, turns).tobytes() for side in (plain, plain[::-1]) for turns in range(4)}
    assert {view.tobytes() for view in take(images, 3, range(8))} == expected
    assert not take(images, BLACK, [0, 99]).any()


def test_a_random_view_is_one_bilinear_warp_within_the_settings(images):
    views = np.arange(100, 400)
    matrices = augmentation.transforms(views, 32, Config()).reshape(-1, 2, 3)
    scale = np.linalg.det(matrices[:, :, :2])
    assert 0.4 < (scale < 0).mean() < 0.6 and 0.13 < np.abs(np.sqrt(np.abs(scale)) - 1).max() <= 0.15
    assert 3 < np.abs(matrices @ [15.5, 15.5, 1] - 15.5).max() <= 3.2
    plain, warped = take(images, 3, [0])[0], take(images, 3, views[:1])[0]
    expected = affine_transform(plain[..., 0].T, matrices[0], order=1).T
    np.testing.assert_allclose(warped[9:-9, 9:-9, 0], expected[9:-9, 9:-9], atol=1e-2)


def test_the_warp_is_tensorflows_at_the_edges_too():
    noise = np.random.default_rng(0).uniform(0, 255, (40, 21, 21, 3)).astype("float32")
    matrices = augmentation.transforms(np.arange(40), 21, Config(shift=0.9, zoom=0.9))
    expected = tf.raw_ops.ImageProjectiveTransformV3(
        images=noise,
        transforms=np.pad(matrices, [(0, 0), (0, 2)]),
        output_shape=(21, 21),
        fill_value=0.0,
        interpolation="BILINEAR",
        fill_mode="REFLECT",
    )
    np.testing.assert_allclose(
        list(map(warp, tf.constant(noise), tf.constant(matrices))), expected, atol=1e-2
    )


def assert_as_tensorflow_reads(records):
    """A SavedModel must choose the same siblings, from TensorFlow's pixels and fingerprints."""
    rows = np.arange(len(records))
    expected = np.array([tf.io.decode_jpeg(records.jpeg(row), 3) for row in rows])
    images = Images([records], Config())
    sums, checksums = np.divmod(images.keys(rows), 2**CHECKSUM_BITS)
    np.testing.assert_array_equal(sums, expected.sum((1, 2, 3)))
    np.testing.assert_array_equal(
        checksums, tf.bitcast(tf.fingerprint(expected), tf.int64) % 2**CHECKSUM_BITS
    )
    np.testing.assert_array_equal(images.load(rows, 0 * rows)["stored"], expected)


@pytest.mark.parametrize("size", [16, 37, 384])
def test_pixels_and_checksums_are_tensorflows_bit_for_bit(tmp_path, size):
    assert_as_tensorflow_reads(make_records(tmp_path, 2, size=size, folds=1))


def test_real_pixels_and_checksums_are_tensorflows_too(sample_data, tmp_path):
    folder = sample_data / "isic2020"
    table = pd.read_csv(folder / "enriched.csv").head(100)
    assert_as_tensorflow_reads(api.prepare(folder / "images", table, tmp_path / "records", size=256))


def test_an_image_that_was_loaded_is_not_decoded_again_for_its_key(images, monkeypatch):
    rows = np.arange(5)
    expected = Images(images.sets, Config()).keys(rows)
    images.load(rows, rows)
    monkeypatch.delattr("simplejpeg.decode_jpeg")
    np.testing.assert_array_equal(images.keys(rows), expected)


@pytest.mark.parametrize("size", [16, 24, 32, 50])
def test_records_of_several_sizes_are_resized_as_tensorflow_does(cohort, tmp_path, size):
    sets = [Records(cohort / "records"), make_records(tmp_path, 1, size=45, folds=1)]
    found = Images(sets, Config(size=size)).take(np.array([0, len(sets[0])]), np.zeros(2, int))
    for image, records in zip(found, sets, strict=True):
        expected = tf.image.resize(tf.io.decode_jpeg(records.jpeg(0)), (size, size), antialias=True)
        np.testing.assert_allclose(image, expected, atol=2e-3)
