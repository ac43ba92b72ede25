import keras
import numpy as np
import pytest
import tensorflow as tf

from ciffnet.config import Config
from ciffnet.data.sources import Images
from ciffnet.models.builders import new_network
from ciffnet.runs.networks import precision
from ciffnet.runtime.cluster import cluster
from ciffnet.runtime.scoring import Encoder
from ciffnet.training.step import ScaledAdam
from ciffnet.training.tasks import Task
from tests.making import SMALL, scramble
from tfrecords_tools.records import Records


def test_the_optimiser_is_keras_adam_at_a_scaled_rate():
    ours, theirs = ([keras.Variable(np.ones(3, "float32")) for _ in range(2)] for _ in range(2))
    scaled, plain = (
        ScaledAdam([1, 0.1], learning_rate=0.01),
        [keras.optimizers.Adam(r) for r in (0.01, 0.001)],
    )
    for gradient in np.random.default_rng(0).normal(size=(5, 3)).astype("float32"):
        scaled.apply([tf.constant(gradient)] * 2, ours)
        for optimizer, variable in zip(plain, theirs, strict=True):
            optimizer.apply([tf.constant(gradient)], [variable])
    np.testing.assert_allclose([v.numpy() for v in ours], [v.numpy() for v in theirs], atol=1e-6)


def one_epoch(cohort, phase, rows, replicas=1, **settings):
    """The loss, the weights, and Adam's first moments, which are a running mean of the gradients."""
    records, devices = Records(cohort / "records"), cluster(replicas)
    with devices.strategy.scope(), precision(settings.get("precision", "float32")):
        keras.utils.set_random_seed(0)
        network = new_network(phase, SMALL | {"size": 32} | settings)
    for part in network.parts.values():
        scramble(part)
    source = Images([records], 32, network.config)
    task = Task(network, source, np.arange(rows), records.rows, devices)
    step = task.step()
    loss = task.run_epoch(step, task.batches(np.random.default_rng(0)), "")
    weights = [v for part in network.parts.values() for v in part.weights]
    for variable in weights:
        first, *others = devices.strategy.experimental_local_results(variable.value)
        assert all(np.array_equal(first, other) for other in others), f"Replicas differ in {variable.path}"
    moments = step.adam.momentums
    return loss, *(np.concatenate([np.ravel(v.numpy()) for v in some]) for some in (weights, moments))


@pytest.mark.parametrize("shared", [False, True])
def test_two_replicas_give_the_same_update_as_one(cohort, shared):
    one, two = (one_epoch(cohort, 3, 37, n, batch_size=15, shared_extractor=shared) for n in (1, 2))
    assert np.abs(one[2]).max() > 1e-2
    for ours, theirs in zip(one, two, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_an_almost_empty_last_batch_with_batchnorm_and_dropout_stays_finite(cohort):
    assert all(np.isfinite(part).all() for part in one_epoch(cohort, 1, 65, 2, batch_size=16, dropout=0.2))


def test_class_weights_give_the_positives_their_share_of_the_loss(cohort):
    records, rows = Records(cohort / "records"), np.arange(40)
    settings = {
        "size": 32,
        "mksa": False,
        "freeze_backbone": True,
        "imbalance": "weights",
        "positive_share": 0.3,
    }
    with cluster().strategy.scope():
        network = new_network(1, SMALL | settings | {"batch_size": 40})
    network.parts["classifier"].get_layer("logit").bias.assign([2.0])  # Its kernel is 0, so each logit is 2.
    task = Task(network, Images([records], 32, network.config), rows, records.rows, cluster())
    loss = task.run_epoch(task.step(), task.batches(np.random.default_rng(0)), "")
    assert loss == pytest.approx(0.3 * np.log1p(np.exp(-2)) + 0.7 * np.log1p(np.exp(2)), rel=1e-5)


def test_two_replicas_score_each_row_once_and_in_order(cohort):
    records = Records(cohort / "records")
    images, rows = Images([records], 32, Config()), np.arange(33)
    found = Encoder(cluster(2), lambda x: tf.reduce_mean(x, axis=(1, 2, 3)), images, 15)(rows)
    np.testing.assert_allclose(found, images.take(rows, 0 * rows).numpy().mean(axis=(1, 2, 3)), rtol=1e-4)


def test_accumulated_batches_and_xla_equal_one_large_batch(cohort):
    frozen = {"freeze_backbone": True}  # BatchNorm in training would depend on the batch
    large = one_epoch(cohort, 1, 21, batch_size=24, **frozen)
    small = one_epoch(cohort, 1, 21, batch_size=8, accumulate=10**30, xla=True, **frozen)
    np.testing.assert_allclose(large[0], small[0], atol=1e-5)
    np.testing.assert_allclose(large[2], small[2], atol=1e-5)


@pytest.mark.parametrize(
    "option", [{"precision": "mixed_float16", "replicas": 2}, {"precision": "mixed_bfloat16"}, {"xla": True}]
)
def test_hardware_options_train_with_about_the_same_loss(cohort, option):
    common = {"batch_size": 16, "mksa": False, "learning_rates": (1e-5,) * 3}
    loss, weights, moments = one_epoch(cohort, 1, 96, **common, **option)
    assert loss == pytest.approx(one_epoch(cohort, 1, 96, **common)[0], rel=0.05)
    assert np.isfinite(weights).all() and moments.any()
