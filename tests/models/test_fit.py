"""`api.dataset`, and Keras's `fit` on a model from `build_ciffnet`."""

import keras
import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss

from ciffnet import api
from ciffnet.models import CompoundLoss, build_ciffnet, build_single_image, compound_loss
from tests.making import ENGINE, environment_of, python, scramble
from tfrecords_tools.records import Records

SETTINGS = {"backbone": "tiny", "size": 32, "mksa": False, "width": 8, "bfus": 1, "shared_extractor": True}
PLAIN = {"flip": False, "rotation": 0, "shift": 0, "zoom": 0}
needs_tensorflow = pytest.mark.skipif(ENGINE != "tensorflow", reason="tf.data needs TensorFlow")


@pytest.fixture(scope="module")
def model():
    return scramble(build_ciffnet(**SETTINGS))


@pytest.fixture(scope="module")
def arrays():
    """Four patients with three lesions each."""
    rng = np.random.default_rng(0)
    images = (rng.uniform(0, 255, (12, 1, 1, 3)) + np.zeros((32, 32, 1))).astype("float32")
    labels = (rng.random(12) < 0.4).astype("float32")
    index = np.array([[n - n % 3 + (n + step) % 3 for step in (1, 2)] for n in range(12)], "int32")
    return {"primary": images, "context": images, "index": index}, {"logit": labels, "context_logit": labels}


def reference_loss(model, inputs, labels):
    """Equation 10, lesion by lesion, on the whole set at once."""
    outputs = {name: np.asarray(values, float) for name, values in model(inputs).items()}

    def entropy(name, rows):
        return log_loss(labels[name][rows], expit(outputs[name][rows]), labels=[0, 1])

    each = [
        0.8 * entropy("logit", [n]) + 0.2 * entropy("context_logit", siblings)
        for n, siblings in enumerate(inputs["index"])
    ]
    return np.mean(each)


@pytest.mark.parametrize("loss", [CompoundLoss(), compound_loss, None], ids=["class", "function", "default"])
def test_shuffled_batches_of_arrays_keep_each_lesions_own_siblings(model, arrays, loss):
    """With a learning rate of 0, only other siblings could change the loss."""
    model.compile(keras.optimizers.SGD(0.0), loss=loss, metrics=[keras.metrics.AUC(from_logits=True)])
    history = model.fit(*arrays, batch_size=4, epochs=2, validation_data=arrays, verbose=0).history
    expected = reference_loss(model, *arrays)
    assert history["loss"] + history["val_loss"] == pytest.approx([expected] * 4, rel=1e-4)
    assert model.evaluate(*arrays, 5, verbose=0)[0] == pytest.approx(expected, rel=1e-4)


def test_sample_weights_and_a_loss_for_each_output_work_and_the_model_reloads(model, arrays, tmp_path):
    inputs, labels = arrays
    entropy = keras.losses.BinaryCrossentropy(from_logits=True)
    model.compile(
        "sgd",
        loss={"logit": entropy, "context_logit": entropy},
        loss_weights={"logit": 0.8, "context_logit": 0.2},
    )
    expected = reference_loss(model, *arrays)
    assert model.evaluate(*arrays, batch_size=3, verbose=0)[0] == pytest.approx(expected, rel=1e-4)
    model.compile("sgd", loss=CompoundLoss(), metrics=["mse"])
    weighted = model.evaluate(*arrays, batch_size=3, sample_weight=np.full(12, 2.0), verbose=0)[0]
    assert weighted == pytest.approx(2 * expected, rel=1e-4)
    model.save(tmp_path / "model.keras")
    again = keras.saving.load_model(tmp_path / "model.keras")
    assert again.evaluate(*arrays, verbose=0)[0] == pytest.approx(expected, rel=1e-4)


@needs_tensorflow
def test_calls_that_would_part_lesions_from_their_siblings_are_refused(model, arrays):
    import tensorflow as tf

    model.compile("sgd")
    sliced = tf.data.Dataset.from_tensor_slices(arrays)
    with pytest.raises(api.InputError, match="validation_split"):
        model.fit(*arrays, validation_split=0.5)
    for wrong in sliced.batch(4), sliced.shuffle(12, seed=0).batch(12):
        with pytest.raises(api.InputError, match="index"):
            model.fit(wrong)
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        mirrored = build_ciffnet(**SETTINGS)
        mirrored.compile("sgd")
    with pytest.raises(api.InputError, match="replicas"):
        mirrored.fit(*arrays)


def test_the_summary_shows_the_papers_modules_at_its_top_level(trained):
    for model in build_ciffnet(backbone="tiny", size=32), api.load(trained.path, fold=0):
        lines = []
        model.summary(print_fn=lambda text, lines=lines: lines.append(text), line_length=150)
        assert all(f"({name})" in "".join(lines) for name in ("MKSA", "CFF", "CCFF"))


@needs_tensorflow
def test_an_epoch_has_each_training_lesion_once_beside_its_own_patients(cohort):
    rows = Records(cohort / "records").rows.set_index("image_name")
    known = {}
    for fold in 0, 1:
        images = np.concatenate(
            [inputs["primary"] for inputs, _ in api.dataset(cohort / "records", fold, "test")]
        )
        known |= dict(zip((one.tobytes() for one in images), rows.index[rows["fold"] == fold], strict=True))

    def rows_of(images):
        return rows.loc[[known[one.round().tobytes()] for one in images]]

    data, orders = api.dataset(cohort / "records", 0, batch_size=16, context=3, monitor="train", **PLAIN), []
    for _ in range(2):
        orders.append([])
        for inputs, labels in data.as_numpy_iterator():
            primary, context = rows_of(inputs["primary"]), rows_of(inputs["context"])
            assert len(primary) <= 16 and inputs["index"].shape == (len(primary), 3)
            assert labels["logit"].tolist() == primary["target"].tolist()
            assert labels["context_logit"].tolist() == context["target"].tolist()
            for name, index in zip(primary.index, inputs["index"], strict=True):
                siblings = context.iloc[index[index >= 0]]
                assert name not in siblings.index and (siblings["patient"] == rows["patient"][name]).all()
            orders[-1] += primary.index.tolist()
        assert sorted(orders[-1]) == sorted(rows.index[rows["fold"] == 1])
    assert orders[0] != orders[1]


@needs_tensorflow
def test_the_test_split_gives_a_runs_held_out_scores(trained, cohort):
    model = api.load(trained.path, fold=0)
    found = model.predict(api.dataset(cohort / "records", 0, "test", batch_size=20), verbose=0)["probability"]
    np.testing.assert_allclose(found, trained.predictions(3)["target"], atol=1e-5)


@needs_tensorflow
@pytest.mark.parametrize(
    ("build", "more"),
    [
        (build_ciffnet, {"metadata": True, "missing_context": "black", "size": 16}),
        (build_single_image, {"cff": False, "ccff": False}),
    ],
)
def test_a_model_fits_the_dataset_of_its_settings(cohort, build, more):
    settings = SETTINGS | more | {"monitor": "fold"}
    model, splits = (
        build(**settings),
        [api.dataset(cohort / "records", 0, one, **settings) for one in ("train", "validation")],
    )
    model.compile(keras.optimizers.Adam(3e-3))
    history = model.fit(splits[0], validation_data=splits[1], epochs=4, verbose=0).history
    assert history["loss"][-1] < history["loss"][0] and np.isfinite(history["val_loss"]).all()


@needs_tensorflow
def test_a_dataset_feeds_jax_too(cohort):
    program = (
        "import sys; from ciffnet import api; from ciffnet.models import build_ciffnet;"
        f"model = build_ciffnet(**{SETTINGS}); model.compile('adam');"
        "losses = model.fit(api.dataset(sys.argv[1], batch_size=64), epochs=3, verbose=0).history['loss'];"
        "assert losses[-1] < losses[0]"
    )
    done = python("-c", program, cohort / "records", env=environment_of("jax") | {"PYTHONPATH": ""})
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"split": "val"}, "split"),
        ({"split": "validation", "monitor": "train"}, "no validation"),
        ({"fold": 2}, "fold"),
        ({"mixup": 0.2}, "mixup"),
        ({"fold": "all"}, "one fold"),
    ],
)
def test_a_dataset_refuses_what_it_cannot_give(cohort, arguments, expected):
    with pytest.raises(api.InputError, match=expected):
        api.dataset(cohort / "records", **arguments)
