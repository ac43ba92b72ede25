"""The profile's sample, distances and limits, on made-up vectors and images."""

import numpy as np
import pandas as pd
import pytest
from scipy.ndimage import gaussian_filter
from sklearn.neighbors import NearestNeighbors

from ciffnet.checks.image_profile import SAMPLE, ImageProfile, PixelProfile, sample_rows
from ciffnet.checks.image_quality import measure_quality


def table_of(groups, **columns):
    hashes = [f"{n:08x}" for n in np.random.default_rng(0).permutation(len(groups))]
    plain = {"record_set": 0, "target": 0, "fold": np.asarray(groups) % 5, "original_side": 0}
    return pd.DataFrame({"group": groups, "jpeg_hash": hashes} | plain | columns)


def grainy(seed, contrast=30):
    """Its detail falls with its frequency, as a photograph's does."""
    noise = np.random.default_rng(seed).normal(size=(128, 128))
    grey = sum(width * gaussian_filter(noise, width) for width in (0.5, 1, 2, 4, 8))
    return np.repeat((128 + contrast * grey / grey.std()).clip(0, 255).astype(np.uint8)[..., None], 3, -1)


def test_the_sample_has_the_rare_class_each_record_set_and_many_patients():
    numbers = np.arange(5000)
    table = table_of(numbers // 20, target=(numbers % 100 == 0).astype(int), record_set=numbers // 4900)
    sample = table.iloc[sample_rows(table)]
    assert len(sample) == SAMPLE and sample["target"].sum() == 50 and sample["record_set"].sum() == 100
    assert sample["group"].nunique() == 250


@pytest.mark.parametrize(("features", "tolerance"), [(64, 0.002), (5000, 0.05)])
def test_distances_are_those_of_the_whole_vectors(features, tolerance):
    rng = np.random.default_rng(0)
    known, new = np.split(np.abs(rng.normal(size=(130, 8)) @ rng.normal(size=(8, features))), [100])
    profile = ImageProfile.of(None, known, table_of(np.arange(100)), 0)
    deviation = known.std(axis=0) + 0.05 * known.std(axis=0).mean()
    nearest = NearestNeighbors(n_neighbors=5, metric="cosine").fit(np.arcsinh(known / deviation))
    chords = np.sqrt(2 * nearest.kneighbors(np.arcsinh(new / deviation))[0])
    np.testing.assert_allclose(profile.distances(new), chords.mean(axis=1), rtol=2 * tolerance)


def test_near_identical_siblings_do_not_make_new_patients_fail():
    rng, groups = np.random.default_rng(0), np.arange(400) // 10
    vectors = 3 + rng.normal(size=(40, 32))[groups] + rng.normal(0, 0.01, (400, 32))
    profile = ImageProfile.of(None, vectors, table_of(groups), 0)
    assert (profile.distances(3 + rng.normal(size=(500, 32))) > profile.furthest).mean() < 0.05
    assert (profile.distances(rng.normal(0, 3, (500, 32))) > profile.furthest).all()


def test_the_limit_suits_unseen_images_where_training_drew_its_own_together():
    rng, table = np.random.default_rng(0), table_of(np.arange(500), fold=np.arange(500) // 20)
    vectors = 5 + rng.normal(size=(500, 32)) * np.where(table["fold"] == 0, 1, 0.5)[:, None]
    aware, unaware = (ImageProfile.of(None, vectors, table, fold) for fold in (0, 99))
    distances = aware.distances(5 + rng.normal(size=(2000, 32)))
    assert (distances > aware.furthest).mean() < 0.8 * (distances > unaware.furthest).mean()


@pytest.mark.parametrize("groups", [[0], [0] * 50, [0, 1, 2]])
def test_too_few_images_or_patients_set_no_limit(groups):
    table, images = table_of(groups), [grainy(n)[:16, :16] for n in range(len(groups))]
    pixels = PixelProfile.of(16, [measure_quality(one, 16) for one in images], table, 16)
    profile = ImageProfile.of(pixels, np.random.default_rng(0).random((len(groups), 4)), table, 0)
    assert profile.furthest == pixels.furthest_texture == np.inf


def test_blur_is_told_from_faintness_and_a_page_from_grain():
    usual = PixelProfile.of(
        128, [measure_quality(grainy(n), 128) for n in range(40)], table_of(range(40)), 128
    )
    new, faint = (measure_quality(grainy(99, contrast), 128) for contrast in (30, 10))
    blurred = measure_quality(gaussian_filter(grainy(99), (1.28, 1.28, 0)), 128)
    assert blurred.sharpness < usual.least_sharpness < min(new.sharpness, faint.sharpness)
    assert faint.contrast > usual.least_contrast
    page = np.full((128, 128, 3), 255, np.uint8)
    page[10:60:6, 10:100] = 0
    textures = np.array([new.texture, measure_quality(page, 128).texture])
    assert usual.has_other_texture(textures).tolist() == [False, True]


@pytest.mark.parametrize(("sides", "least"), [(0, 192), (4000, 192), (150, 75)])
def test_small_is_under_half_of_the_models_size_or_of_its_own_small_images(sides, least):
    table = table_of([0], original_side=sides)
    assert PixelProfile.of(128, [measure_quality(grainy(0), 128)], table, 384).least_side == least
