"""Each layer against its formula, written out in NumPy with loops."""

import numpy as np
import pytest
from scipy.signal import correlate
from scipy.special import expit, softmax

from ciffnet import layers
from ciffnet.layers.mksa import OneTokenWarning
from tests.making import scramble

RNG = np.random.default_rng(0)
MAPS = RNG.normal(size=(2, 7, 5, 6)).astype("float32")
A, B = RNG.normal(size=(2, 3, 6)).astype("float32")
CONTEXT = RNG.normal(size=(3, 4, 6)).astype("float32")
PRESENT = np.array([[1, 1, 1, 1], [0, 1, 0, 1], [0, 0, 0, 0]], bool)


def dense(layer, *parts):
    return np.concatenate(parts) @ layer.kernel.numpy() + (layer.bias.numpy() if layer.use_bias else 0)


def relu(x):
    return np.maximum(x, 0)


def sa(layer, image):
    k = layer.kernel_size
    padded = np.pad(image, [(-n % k // 2, -n % k - -n % k // 2) for n in image.shape[:2]] + [(0, 0)])
    areas = [
        padded[y : y + k, x : x + k] for y in range(0, len(padded), k) for x in range(0, padded.shape[1], k)
    ]
    kernel, bias = layer.project.get_weights()
    query, key, value = np.split(np.array([np.tensordot(a, kernel, 3) + bias for a in areas]), 3, axis=1)
    return softmax(query @ key.T / np.sqrt(layer.width), axis=1) @ value


def mksa(layer, image):
    pooled = [sa(branch, image).mean(axis=0) for branch in layer.branches]
    return image.mean(axis=(0, 1)) + layer.alpha.numpy() * dense(layer.merge, *pooled)


def bfu(layer, a, b):
    z = relu(dense(layer.compare, a, b))
    return z if layer.last else (relu(dense(layer.refine_a, a, z)), relu(dense(layer.refine_b, b, z)))


def bff(layer, a, b):
    first, second, third = layer.cascade
    return bfu(third, *bfu(second, *bfu(first, a, b)))


def cff(layer, vectors, present):
    attended = np.array([x * expit(dense(layer.gate, relu(dense(layer.squeeze, x)))) for x in vectors])
    weights = np.zeros(len(vectors))
    if present.any():
        weights[present] = softmax([dense(layer.score, x)[0] for x in attended[present]])
    return weights @ attended, weights


def ccff(layer, primary, vectors, present):
    return cff(layer.cff, [bff(layer.bff, primary, x) for x in vectors], present)


def excitation(layer, pooled):
    return dense(layer.excite, relu(dense(layer.squeeze, pooled)))


def se(layer, image):
    return image * expit(excitation(layer, image.mean(axis=(0, 1))))


def cbam(layer, image):
    gated = image * expit(
        excitation(layer, image.mean(axis=(0, 1))) + excitation(layer, image.max(axis=(0, 1)))
    )
    kernel, bias = layer.spatial.get_weights()
    planes = gated.mean(axis=2), gated.max(axis=2)
    return (
        gated
        * expit(sum(correlate(p, kernel[:, :, n, 0], "same") for n, p in enumerate(planes)) + bias)[..., None]
    )


@pytest.mark.parametrize(
    ("layer", "inputs", "formula"),
    [
        (lambda: layers.SA(2, 8), [MAPS], sa),
        (layers.MKSA, [MAPS], mksa),
        (lambda: layers.BFU(5), [A, B], bfu),
        (lambda: layers.BFF(5), [A, B], bff),
        (layers.CFF, [CONTEXT, PRESENT], cff),
        (lambda: layers.CCFF(8), [A, CONTEXT, PRESENT], ccff),
        (lambda: layers.SE(2), [MAPS], se),
        (lambda: layers.CBAM(2), [MAPS], cbam),
    ],
    ids=["sa", "mksa", "bfu", "bff", "cff", "ccff", "se", "cbam"],
)
def test_formula(layer, inputs, formula):
    layer = layer()
    layer(*inputs)
    found = scramble(layer)(*inputs)
    for n, example in enumerate(zip(*inputs, strict=True)):
        expected = formula(layer, *example)
        pairs = zip(found, expected, strict=True) if isinstance(found, tuple) else [(found, expected)]
        for ours, theirs in pairs:
            np.testing.assert_allclose(ours[n], theirs, atol=1e-5)


def test_mksa_starts_as_average_pooling_and_warns_of_one_token():
    small = MAPS[:, :3, :3]
    with pytest.warns(OneTokenWarning, match="4x4 branch"):
        np.testing.assert_allclose(layers.MKSA()(small), small.mean(axis=(1, 2)), atol=1e-6)


def test_what_an_empty_slot_holds_changes_nothing():
    layer = layers.CCFF(8)
    poisoned = np.where(PRESENT[..., None], CONTEXT, np.nan)
    np.testing.assert_array_equal(layer(A, CONTEXT, PRESENT)[0], layer(A, poisoned, PRESENT)[0])
