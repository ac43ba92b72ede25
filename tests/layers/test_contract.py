import os

import keras
import numpy as np
import pytest
import tensorflow as tf

from ciffnet import layers
from tests.making import python, scramble

RNG = np.random.default_rng(0)
MAPS, VECTORS, SLOTS = (RNG.normal(size=s).astype("float32") for s in [(2, 8, 8, 3), (2, 6), (2, 4, 6)])
PRESENT = np.array([[1, 0, 1, 1], [0, 0, 0, 0]], bool)
CASES = {
    "SA": ({"kernel_size": 2, "width": 4}, [MAPS]),
    "MKSA": ({"kernel_sizes": (1, 3), "width": 4}, [MAPS]),
    "SE": ({"reduction": 2}, [MAPS]),
    "CBAM": ({"reduction": 2}, [MAPS]),
    "BFU": ({"width": 5}, [VECTORS, VECTORS]),
    "BFF": ({"width": 5, "bfus": 2}, [VECTORS, VECTORS]),
    "CFF": ({"reduction": 2}, [SLOTS, PRESENT]),
    "CCFF": ({"width": 5, "bfus": 1}, [VECTORS, SLOTS, PRESENT]),
    "Contrast": ({}, [VECTORS, SLOTS, PRESENT]),
    "Gain": ({}, [MAPS]),
    "Zoom": ({}, [MAPS, MAPS[:, :4, :4, 0] ** 3]),
    "GatherContext": ({}, [VECTORS, np.array([[1, -1], [0, 1]], "int32")]),
    "InputScaling": ({"scale": [1, 2, 3], "offset": [0, 1, 0], "bgr": True}, [MAPS]),
    "PatchGrid": ({"side": 1}, [SLOTS]),
    "Standardise": ({}, [VECTORS]),
    "Summarise": ({"statistics": ["centre", "spread"]}, [MAPS]),
}


@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize("name", layers.__all__)
def test_shapes_and_finite_gradients_under_each_precision(name, policy):
    arguments, inputs = CASES[name]
    layer = getattr(layers, name)(**arguments, dtype=policy)
    symbolic = keras.tree.flatten(layer(*(keras.Input(batch_shape=x.shape, dtype=x.dtype) for x in inputs)))
    with tf.GradientTape() as tape:
        outputs = keras.tree.flatten(layer(*inputs))
        total = sum(tf.reduce_sum(tf.cast(x, tf.float32)) for x in outputs)
    assert [tuple(x.shape) for x in outputs] == [x.shape for x in symbolic]
    gradients = tape.gradient(total, layer.trainable_weights) if layer.trainable_weights else []
    assert all(np.isfinite(tf.cast(x, tf.float32)).all() for x in [*outputs, *gradients])


def test_every_layer_loads_after_import_ciffnet_and_gives_the_same_on_jax(tmp_path):
    inputs, outputs, values = [], [], []
    for name, (arguments, arrays) in CASES.items():
        own = [keras.Input(x.shape[1:], dtype=x.dtype) for x in arrays]
        outputs += keras.tree.flatten(getattr(layers, name)(**arguments)(*own))
        inputs, values = inputs + own, values + arrays
    model = scramble(keras.Model(inputs, outputs))
    model.save(tmp_path / "all.keras")
    np.savez(tmp_path / "in.npz", *values)
    script = (
        "import ciffnet, jax, keras, numpy as np; assert keras.backend.backend() == 'jax';"
        "model = jax.jit(keras.saving.load_model('all.keras').__call__);"  # No TensorFlow op can be traced.
        "np.savez('out.npz', *model(list(np.load('in.npz').values())))"
    )
    python("-c", script, cwd=tmp_path, check=True, env=os.environ | {"KERAS_BACKEND": "jax"})
    for ours, theirs in zip(model(values), np.load(tmp_path / "out.npz").values(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "bad"), [("SA", "kernel_size"), ("BFU", "width"), ("CCFF", "bfus"), ("CFF", "reduction")]
)
def test_bad_arguments(name, bad):
    with pytest.raises(ValueError, match=bad):
        getattr(layers, name)(**{bad: 0})
