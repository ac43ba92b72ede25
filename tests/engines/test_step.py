"""One epoch's update, whatever the devices, the compiler and the plan."""

import keras
import numpy as np
import pytest
from ciffnet.inference.encoding import Reader
from ciffnet.training.steps import Steps
from ciffnet.training.tasks import Task, sampler_for

from ciffnet import backend
from ciffnet.backend.backbone_pass import Plan
from ciffnet.config import Config
from ciffnet.data.loading import Arrays, Images, Resident
from ciffnet.data.siblings import BLACK
from ciffnet.data.splits import all_rows
from ciffnet.inference.predictor import Passes
from ciffnet.models.builders import new_network
from tests.making import ENGINE, SMALL, scramble
from tfrecords_tools.records import Records


def make_task(cohort, phase, rows, replicas=1, source=None, **settings):
    records, engine = Records(cohort / "records"), backend.start(replicas)
    with engine.building(settings.get("precision", "float32")):
        keras.utils.set_random_seed(0)
        network = new_network(phase, SMALL | {"size": 32} | settings)
    sampler = sampler_for(network, np.arange(rows), all_rows(records, []))
    return Task(Steps(engine, network, sampler.roles), sampler, source or Images([records], network.config))


def one_epoch(*arguments, plan=None, **settings):
    """The loss, the weights, and Adam's first moments, which are a running mean of the gradients."""
    task = make_task(*arguments, **settings)
    for part in task.network.parts.values():
        scramble(part)
    if plan:
        task.steps.memory = task.steps.memory._replace(plan=plan)
    step = task.steps.fresh()
    loss = task.run_epoch(step, task.batches(np.random.default_rng(0)), "")
    weights = [v for part in task.network.parts.values() for v in part.weights]
    for variable in weights if ENGINE == "tensorflow" else ():
        first, *others = task.engine.strategy.experimental_local_results(variable.value)
        assert all(np.array_equal(first, other) for other in others), f"Replicas differ in {variable.path}"
    assert step.compilations == 1
    moments = step.optimizer.slots["momentum"]
    return loss, *(np.concatenate([np.ravel(v.numpy()) for v in some]) for some in (weights, moments))


def assert_same(ours, theirs):
    assert np.abs(theirs[2]).max() > 1e-2
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5)


@pytest.mark.parametrize(
    ("shared", "hardware"), [(False, {}), (True, {"xla": True}), (True, {"plan": Plan(chunks=3)})]
)
def test_two_replicas_give_the_same_update_as_one(cohort, shared, hardware):
    common = {"batch_size": 15, "shared_extractor": shared}
    assert_same(one_epoch(cohort, 3, 37, 2, **common, **hardware), one_epoch(cohort, 3, 37, 1, **common))


@pytest.mark.skipif(ENGINE != "jax", reason="Under MirroredStrategy, each replica has a batch of its own.")
def test_on_a_mesh_batchnorm_sees_the_whole_batch(cohort):
    common = {"batch_size": 16, "mksa": False, "learning_rates": (1e-5,) * 3}
    assert_same(*(one_epoch(cohort, 1, 16, replicas, **common) for replicas in (2, 1)))


@pytest.mark.skipif(ENGINE != "tensorflow", reason="JAX always compiles.")
def test_a_step_that_is_compiled_whole_is_the_same_step(cohort):
    common = {"batch_size": 16, "learning_rates": (1e-5,) * 3, "colour_jitter": 0.2, "coarse_dropout": 0.1}
    assert_same(one_epoch(cohort, 1, 32, xla=True, **common), one_epoch(cohort, 1, 32, **common))


@pytest.mark.parametrize("replicas", [1, 2])
def test_vectors_that_stay_on_the_devices_train_as_those_gathered_on_the_host(cohort, replicas):
    rows, common = np.append(np.arange(37), BLACK), {"batch_size": 15, "missing_context": "black"}
    vectors = np.random.default_rng(0).normal(size=(2, len(rows), 48)).astype("float32")
    resident = one_epoch(cohort, 2, 37, replicas, Resident(rows, vectors, 50), **common)
    assert_same(resident, one_epoch(cohort, 2, 37, 1, Arrays([(rows, vectors)]), **common))


def test_an_almost_empty_last_batch_with_batchnorm_and_dropout_stays_finite(cohort):
    assert all(np.isfinite(part).all() for part in one_epoch(cohort, 1, 65, 2, batch_size=16, dropout=0.2))


def test_an_overflow_in_float16_skips_the_update_on_all_replicas_and_halves_the_scale(cohort):
    task = make_task(cohort, 1, 16, 2, batch_size=16, mksa=False, precision="mixed_float16", weight_decay=1.0)
    step, batches = task.steps.fresh(), task.batches(np.random.default_rng(0))
    before, counters = [v.numpy() for v in step.learning.values()], step.optimizer.counters
    counters["loss_scale"].assign(2.0**40)
    assert np.isfinite(task.run_epoch(step, batches, ""))
    assert (counters["loss_scale"].numpy(), counters["iterations"].numpy()) == (2.0**39, 0)
    assert all(map(np.array_equal, before, (v.numpy() for v in step.learning.values())))
    assert not any(moment.numpy().any() for moment in step.optimizer.slots["momentum"])
    counters["loss_scale"].assign(8.0)
    counters["finite_updates"].assign(1999)
    task.run_epoch(step, batches, "")
    assert [counters[name].numpy() for name in ("loss_scale", "finite_updates", "iterations")] == [16, 0, 1]


def test_bfloat16_trains_a_backbone_with_the_gradients_of_float32_to_its_rounding(cohort):
    common = {"batch_size": 16, "mksa": False, "learning_rates": (1e-5,) * 3}
    half, full = (one_epoch(cohort, 1, 32, precision=one, **common) for one in ("mixed_bfloat16", "float32"))
    assert half[0] == pytest.approx(full[0], rel=0.01)
    assert 0 < np.linalg.norm(half[2] - full[2]) < 0.1 * np.linalg.norm(full[2])


@pytest.mark.parametrize("between_waits", [1, 4])
def test_two_replicas_read_each_row_once_and_in_order(cohort, monkeypatch, between_waits):
    engine, config = backend.start(2), Config(size=24, colour_jitter=0.2, coarse_dropout=0.1)
    monkeypatch.setattr(engine, "batches_between_waits", between_waits)
    images, rows = Images([Records(cohort / "records")], config), np.arange(33)
    same = Passes(engine, config).of("same", {}, lambda inputs: inputs)
    found = np.concatenate(list(Reader(engine, images, 5).stream(same, rows, 3 * rows, "")))
    np.testing.assert_allclose(found, images.take(rows, 3 * rows), atol=1e-2)


def test_losses_that_are_read_in_groups_add_up_to_the_same(cohort, monkeypatch):
    common = {"batch_size": 5, "mksa": False, "freeze_backbone": True}
    expected = one_epoch(cohort, 1, 33, **common)
    monkeypatch.setattr(backend.start(), "batches_between_waits", 3)
    assert_same(one_epoch(cohort, 1, 33, **common), expected)


def test_a_pass_cannot_read_a_variable_that_it_was_not_given():
    engine, stray = backend.start(), keras.Variable(2.0, name="stray")
    scaled = Passes(engine, Config()).of("scaled", {}, lambda batch: batch["x"] * stray.value)
    with pytest.raises(LookupError, match="reads stray"):
        scaled(engine.put({"x": np.ones(2, "float32")}, {}))
