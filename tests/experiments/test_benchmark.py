"""The baselines do the work that they are credited with. Nothing here is timed."""

import numpy as np
import pytest
import tensorflow as tf

from ciffnet.api import InputError
from ciffnet.config import Config
from experiments.benchmark import cached, keras_baselines
from experiments.benchmark.pytorch import find_interpreter


def test_the_baselines_warp_flips_about_the_centre():
    image = np.random.default_rng(0).random((8, 8, 3), np.float32)
    flips = np.stack([image, image[::-1], image[:, ::-1], image[::-1, ::-1]])
    warped = keras_baselines.random_warp(
        tf.constant([image] * 200), Config(rotation=0, shift=0, zoom=0)
    ).numpy()
    matches = np.abs(warped[:, None] - flips).max((2, 3, 4)) < 1e-5
    assert matches.any(1).all() and matches.any(0).all()


def test_the_plain_loops_siblings_are_distinct_rows_of_the_same_patient():
    patient = np.repeat([0, 1, 2], [1, 3, 9])
    for row, found in enumerate(cached.random_siblings(patient, 4, np.random.default_rng(0))):
        others, real = set(np.flatnonzero(patient == patient[row])) - {row}, found[found >= 0]
        assert set(real) <= others and len(set(real)) == len(real) == min(len(others), 4)


def test_pytorch_is_refused_or_left_out_where_it_cannot_be_compared(tmp_path):
    with pytest.raises(InputError, match="torch and timm"):
        find_interpreter(str(tmp_path / "python"), "efficientnet-b0")
    assert find_interpreter(None, "tiny") is None
