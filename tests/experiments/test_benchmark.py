"""The baselines do the work that they are credited with. Nothing here is timed."""

import numpy as np
import pytest
import tensorflow as tf

from ciffnet.api import InputError
from ciffnet.config import Config
from ciffnet.models.network import new_network
from experiments.benchmark import cached, rivals
from experiments.benchmark.pytorch import find_interpreter


def test_the_baselines_warp_flips_about_the_centre():
    image = np.random.default_rng(0).random((8, 8, 3), np.float32)
    flips = np.stack([image, image[::-1], image[:, ::-1], image[::-1, ::-1]])
    warped = rivals.random_warp(tf.constant([image] * 200), Config(rotation=0, shift=0, zoom=0)).numpy()
    matches = np.abs(warped[:, None] - flips).max((2, 3, 4)) < 1e-5
    assert matches.any(1).all() and matches.any(0).all()


def test_the_plain_loops_siblings_are_distinct_rows_of_the_same_patient():
    patient = np.repeat([0, 1, 2], [1, 3, 9])
    for row, found in enumerate(cached.random_siblings(patient, 4, np.random.default_rng(0))):
        others, real = set(np.flatnonzero(patient == patient[row])) - {row}, found[found >= 0]
        assert set(real) <= others and len(set(real)) == len(real) == min(len(others), 4)


def test_the_plain_loop_learns():
    network = new_network(2, {"backbone": "tiny", "weights": "none", "size": 32, "bfus": 1, "width": 16})
    target = np.arange(64) % 2
    features = tf.constant(np.broadcast_to(target[:, None], (4, 64, 48)), tf.float32)
    epoch = cached.plain_epoch(network, np.arange(64) // 8, target)
    losses = [epoch(features) for _ in range(100)]
    assert losses[-1] < 0.9 * losses[0]


def test_pytorch_is_refused_or_left_out_where_it_cannot_be_compared(tmp_path):
    with pytest.raises(InputError, match="torch and timm"):
        find_interpreter(str(tmp_path / "python"), "efficientnet-b0")
    assert find_interpreter(None, "tiny") is None
