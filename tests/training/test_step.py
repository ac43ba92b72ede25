"""One epoch's update, whatever the devices, the compiler and the plan."""

from functools import cache

import numpy as np
import pytest

from ciffnet import backend
from ciffnet.backend import memory
from ciffnet.backend.backbone_pass import Plan
from ciffnet.data.loading import Arrays, Images
from ciffnet.data.siblings import BLACK
from ciffnet.data.splits import all_rows
from ciffnet.models.builders import new_network, seeded
from ciffnet.training.phases import PHASES
from ciffnet.training.step import TrainStep
from tests.making import ENGINE, SMALL, scramble
from tfrecords_tools.records import Records

GENTLE = {"batch_size": 16, "mksa": False, "learning_rates": (1e-5,) * 3}


def make_step(cohort, number, rows, replicas=1, plan=None, **settings):
    """Return a phase's step, and a function that runs it for one epoch and gives the loss."""
    records, engine, phase = Records(cohort / "records"), backend.start(replicas), PHASES[number - 1]
    with engine.building(settings.get("precision", "float32")), seeded(0):
        network = new_network(number, SMALL | {"size": 32} | settings)
    for name, layer in network.layers.items():
        scramble(layer)
        if name in phase.frozen:
            layer.trainable = False
    config, rows, table = engine.resolve(network.config), np.arange(rows), all_rows(records, [])
    sampler = phase.sampler(rows, table, config, network.uses_context, len(network.extractors) == 1)
    source = Images([records], config)
    if sampler.cached_features:
        vectors = np.random.default_rng(0).normal(size=(2, len(rows) + 1, network.feature_size))
        source = Arrays([(np.append(rows, BLACK), vectors.astype("float32"))])
    with pytest.MonkeyPatch.context() as patch:
        if plan:
            patch.setattr(memory.Footprint, "choose_plan", lambda *_: memory.MemoryPlan(plan, 0, ""))
        step = TrainStep(engine, network, phase, sampler.roles, config)
    step.optimizer.reset(settings.get("learning_rates", [phase.learning_rate])[0], config.weight_decay)
    return step, lambda: step.run_epoch(sampler, source, sampler.epoch(np.random.default_rng(0)), "")


@cache  # Several tests compare with the same plain step.
def one_epoch(*arguments, **settings):
    """Return the loss, the weights, and Adam's first moments, which are a running mean of the gradients."""
    step, run_epoch = make_step(*arguments, **settings)
    loss = run_epoch()
    weights = [one for layer in step.network.layers.values() for one in layer.weights]
    for variable in weights if ENGINE == "tensorflow" else ():
        first, *others = step.engine.strategy.experimental_local_results(variable.value)
        assert all(np.array_equal(first, other) for other in others), f"Replicas differ in {variable.path}"
    assert step.traces == 1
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
    assert_same(*(one_epoch(cohort, 1, 16, replicas, **GENTLE) for replicas in (2, 1)))


@pytest.mark.skipif(ENGINE != "tensorflow", reason="JAX always compiles.")
def test_a_step_that_is_compiled_whole_is_the_same_step(cohort):
    common = {"batch_size": 16, "learning_rates": (1e-5,) * 3, "colour_jitter": 0.2, "coarse_dropout": 0.1}
    assert_same(one_epoch(cohort, 1, 32, xla=True, **common), one_epoch(cohort, 1, 32, **common))


def test_two_replicas_train_on_cached_vectors_and_the_black_image_as_one_does(cohort):
    common = {"batch_size": 15, "missing_context": "black"}
    assert_same(*(one_epoch(cohort, 2, 37, replicas, **common) for replicas in (2, 1)))


def test_recomputed_blocks_give_the_plain_steps_update_and_statistics(cohort):
    assert_same(*(one_epoch(cohort, 1, 16, 1, **plan, **GENTLE) for plan in ({"plan": Plan(99)}, {})))


def test_an_almost_empty_last_batch_with_batchnorm_and_dropout_stays_finite(cohort):
    assert all(np.isfinite(part).all() for part in one_epoch(cohort, 1, 65, 2, batch_size=16, dropout=0.2))


def test_an_overflow_in_float16_skips_the_update_on_all_replicas_and_halves_the_scale(cohort):
    step, run_epoch = make_step(cohort, 1, 16, 2, precision="mixed_float16", weight_decay=1.0, **GENTLE)
    optimizer = step.optimizer
    counters = optimizer.loss_scale, optimizer.finite_updates, optimizer.iterations
    before = [one.numpy() for one in optimizer.trained]
    optimizer.loss_scale.assign(2.0**40)
    assert np.isfinite(run_epoch())
    assert [one.numpy() for one in counters] == [2.0**39, 0, 0]
    assert all(map(np.array_equal, before, (one.numpy() for one in optimizer.trained)))
    assert not any(moment.numpy().any() for moment in optimizer.slots["momentum"])
    optimizer.loss_scale.assign(8.0)
    optimizer.finite_updates.assign(1999)
    run_epoch()
    assert [one.numpy() for one in counters] == [16, 0, 1]


def test_bfloat16_trains_a_backbone_with_the_gradients_of_float32_to_its_rounding(cohort):
    half, full = (one_epoch(cohort, 1, 32, precision=one, **GENTLE) for one in ("mixed_bfloat16", "float32"))
    assert half[0] == pytest.approx(full[0], rel=0.01)
    assert 0 < np.linalg.norm(half[2] - full[2]) < 0.1 * np.linalg.norm(full[2])


def test_losses_that_are_read_in_groups_add_up_to_the_same(cohort, monkeypatch):
    step, run_epoch = make_step(cohort, 2, 33, batch_size=5, ccff=False, learning_rates=(1e-30,) * 3)
    expected = run_epoch()
    monkeypatch.setattr(step.engine, "batches_between_waits", 3)
    assert run_epoch() == pytest.approx(expected, abs=1e-6)
