"""Every form of the JAX engine's pass against Keras's own call of the same backbone."""

import keras
import numpy as np
import pytest

from ciffnet.backend.backbone_pass import Plan
from tests.backend.sample_backbone import IMAGES, assert_alike, backbone
from tests.making import ENGINE

if ENGINE != "jax":
    pytest.skip("This needs KERAS_BACKEND=jax.", allow_module_level=True)

import jax

from ciffnet.backend.jax.backbone_pass import JaxPass


def step(model, call, images=IMAGES):
    """The maps, the gradients of the images and of each weight, and the statistics and seeds afterwards."""
    learnt, state = ([v for v in model.variables if v.trainable is kind] for kind in (True, False))

    def loss(images, values):
        with keras.StatelessScope(list(zip(learnt, values, strict=True))):
            maps = call(images)
            after = [v.value for v in state]
        return (maps * np.random.default_rng(0).normal(size=maps.shape)).mean() * 100, (maps, after)

    found = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(images, [v.value for v in learnt])
    return list(map(np.asarray, jax.tree.leaves(found)))


@pytest.mark.parametrize(
    ("frozen", "dropout", "on_cpu", "plan"),
    [(False, 0.3, True, Plan(recomputed=2)), (True, 0, False, Plan(99, chunks=3))],
)
def test_training_gives_the_maps_gradients_and_state_of_keras(frozen, dropout, on_cpu, plan):
    model = backbone(frozen, dropout)
    ours = JaxPass(model, on_cpu)
    assert len(ours.blocks) > 2
    assert_alike(step(model, lambda x: ours.train(x, plan)), step(model, lambda x: model(x, training=True)))


def test_chunks_draw_dropout_as_batches_of_their_own():
    """With dropout on single values, whose second pass must meet the first one's masks."""
    model = backbone(True, 0.3)
    for layer in model.layers[-1].layers:
        if layer.name.endswith("drop"):
            layer.rate = 0

    def by_halves(images):
        return keras.ops.concatenate([model(half, training=True) for half in (images[:3], images[3:])])

    ours = step(model, lambda x: JaxPass(model).train(x, Plan(99, chunks=2)), IMAGES[:6])
    assert_alike(ours, step(model, by_halves, IMAGES[:6]))
