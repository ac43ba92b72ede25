import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy.special import expit

from ciffnet.models import build_ciffnet, build_single_image, compound_loss
from tests.making import scramble

RNG = np.random.default_rng(0)
IMAGES = RNG.uniform(0, 255, (11, 32, 32, 3)).astype("float32")
LABELS = (np.arange(11) % 4 == 0).astype("float32")
OTHERS = np.array([np.delete(np.arange(11), n) for n in range(11)], "int32")


@pytest.fixture(scope="module")
def model():
    keras.utils.set_random_seed(0)
    return scramble(build_ciffnet(backbone="tiny", size=32, width=16))


def test_shared_passes_equal_the_literal_eleven_image_model(model):
    with tf.GradientTape(persistent=True) as tape:
        out = model({"primary": IMAGES, "context": IMAGES, "index": OTHERS}, training=True)
        shared = tf.reduce_mean(compound_loss(LABELS, out["logit"], LABELS, out["context_logit"], OTHERS))
        literal, logits, entropy = 0, [], tf.nn.sigmoid_cross_entropy_with_logits
        for n, others in enumerate(OTHERS):
            alone = {"primary": IMAGES[n : n + 1], "context": IMAGES[others], "index": np.arange(10)[None]}
            one = model(alone, training=True)
            logits.append(one["logit"][0])
            contextual = tf.reduce_mean(entropy(LABELS[others], one["context_logit"]))
            literal += (0.8 * entropy(LABELS[n], logits[-1]) + 0.2 * contextual) / 11
    np.testing.assert_allclose(out["logit"], logits, atol=1e-5)
    np.testing.assert_allclose(shared, literal, atol=1e-5)
    variables = [v.value for v in model.weights if v.trainable]
    for ours, theirs in zip(tape.gradient(shared, variables), tape.gradient(literal, variables), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_padding_and_the_order_of_context_change_nothing(model):
    def logit(index):
        return model({"primary": IMAGES[:1], "context": IMAGES, "index": np.array([index], "int32")})["logit"]

    np.testing.assert_allclose(logit([3, 5, 7]), logit([-1, 7, -1, 3, 5, -1]), atol=1e-5)
    assert abs(logit([3, 5, 7]) - logit([-1])) > 1e-3


def test_the_whole_model_saves_and_loads(model, tmp_path):
    inputs = {"primary": IMAGES, "context": IMAGES, "index": OTHERS}
    model.save(tmp_path / "model.keras")
    np.testing.assert_allclose(
        keras.saving.load_model(tmp_path / "model.keras")(inputs)["logit"], model(inputs)["logit"]
    )


@pytest.mark.parametrize(
    ("settings", "kinds"),
    [
        ({}, {"MKSA": 2, "CFF": 2, "CCFF": 1, "BFU": 3}),
        ({"mksa": False, "cff": False, "bfus": 1}, {"CFF": 1, "CCFF": 1, "BFU": 1}),
        ({"ccff": False, "shared_extractor": True}, {"MKSA": 1, "CFF": 1}),
        ({"cff": False, "ccff": False, "mksa": False, "comparator": "cbam"}, {"CBAM": 1}),
    ],
)
def test_switches(settings, kinds):
    names = [
        type(layer).__name__
        for layer in build_ciffnet(backbone="tiny", size=32, **settings)._flatten_layers()
    ]
    assert {
        name: names.count(name) for name in ("MKSA", "CFF", "CCFF", "BFU", "CBAM") if name in names
    } == kinds


def test_it_trains_under_compile_and_fit_with_a_keras_loss_for_each_output():
    keras.utils.set_random_seed(0)
    model = build_ciffnet(backbone="tiny", size=32, width=16, bfus=1, shared_extractor=True)
    entropy = keras.losses.BinaryCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(1e-3), loss={"logit": entropy, "context_logit": entropy})
    inputs = {"primary": IMAGES, "context": IMAGES, "index": OTHERS}
    losses = model.fit(inputs, {"logit": LABELS, "context_logit": LABELS}, epochs=20, verbose=0).history
    assert all(losses[name][-1] < 0.9 * losses[name][0] for name in ("logit_loss", "context_logit_loss"))


def test_a_single_image_model_gives_one_logit_each():
    assert build_single_image(backbone="tiny", size=32)({"primary": IMAGES})["logit"].shape == (11,)


def test_weighted_focal_loss_over_real_slots():
    labels, logits, index = np.array([1.0, 0.0]), np.array([-2.0, 0.5]), np.array([[1, -1], [-1, -1]])
    right = np.where(labels, expit(logits), 1 - expit(logits))
    each = -np.array([3, 0.5]) * (1 - right) ** 2 * np.log(right)
    found = compound_loss(labels, logits, labels, logits, index, class_weights=(0.5, 3), gamma=2)
    np.testing.assert_allclose(found, [0.8 * each[0] + 0.2 * each[1], 0.8 * each[1]], rtol=1e-5)
