"""A user's own backbone, fusion layer, loss and optimiser."""

import json
import shutil
import sys
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers, ops

from ciffnet import api
from ciffnet.layers import CFF
from ciffnet.models import build_ciffnet, build_single_image
from tests.making import ENGINE, OTHER_ENGINE, environment_of, odd_vectors, python
from tests.own_parts import MeanDistance, Squared, small_backbone

ROOT = Path(__file__).parents[2]
RECIPE = {"mksa": False, "width": 8, "views": 2, "epochs": (1, 2, 1), "fold": 0, "monitor": "fold"}


def own_parts():
    """New objects at each call, as a script makes them each time that it runs."""
    keras.utils.set_random_seed(0)
    optimizer = keras.optimizers.SGD(0.05, momentum=0.9)
    return {"backbone": small_backbone(), "fusion": MeanDistance(), "loss": Squared(), "optimizer": optimizer}


@pytest.fixture(scope="module")
def own(cohort, tmp_path_factory):
    path = tmp_path_factory.mktemp("own") / "run"
    return api.train(cohort / "records", path, controls=True, **own_parts(), **RECIPE)


@pytest.fixture(scope="module")
def scores(own, cohort):
    return api.predict(own.path, records=cohort / "records").set_index("image_name")["target"]


def test_a_run_trains_copies_of_the_parts_and_gets_a_verdict(own, tmp_path):
    model, first = api.load(own.path, phase=3), own_parts()["backbone"].get_weights()
    assert isinstance(model.get_layer("fusion"), MeanDistance)
    kernels = [one.numpy() for one in model.get_layer("backbone").weights if one.ndim == 4]
    np.testing.assert_array_equal(kernels[0], first[0])  # The user froze this one.
    with np.load(own.checkpoint(0, 3)) as last_epoch:  # The epoch that is kept may be the start.
        kernels = [one for name, one in last_epoch.items() if name.startswith("backbone/") and one.ndim == 4]
    np.testing.assert_array_equal(kernels[0], first[0])
    assert 0 < np.abs(kernels[1] - first[2]).max() < 0.5
    assert own.history(0)["learning_rate"].tolist() == pytest.approx([0.05, 0.05, 0.05, 0.0005])
    held_out, history = own.predictions(1), own.history(0, 1)
    losses = [own.summary(0, 1)["start_loss"], *history["val_loss"]]
    assert min(losses) == pytest.approx(((held_out["label"] - held_out["target"]) ** 2).mean(), rel=1e-4)
    result = api.evaluate(own.path, resamples=100, report=tmp_path / "report.html", gallery=True)
    assert result["verdict"]["answer"] != "untested"


def test_it_resumes_exactly_from_new_objects(own, cohort, tmp_path):
    class Interrupt(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 2:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        api.train(cohort / "records", tmp_path / "run", callbacks=[Interrupt()], **own_parts(), **RECIPE)
    resumed = api.train(cohort / "records", tmp_path / "run", phase=2, **own_parts(), **RECIPE)
    assert resumed.history(0, 2)["loss"].tolist() == own.history(0, 2)["loss"].tolist()
    pd.testing.assert_frame_equal(resumed.predictions(2), own.predictions(2))


def test_a_run_keeps_to_the_parts_that_it_began_with(own, tmp_path, capsys):
    path = shutil.copytree(own.path, tmp_path / "run")
    with pytest.raises(api.InputError, match=r"MeanDistance\(.*units=7"):
        api.train(run=path, fold=0, fusion=MeanDistance(units=7))
    with pytest.raises(api.InputError, match="backbone = "):
        api.train(run=path, fold=0, backbone=small_backbone(filters=7))
    api.train(run=path, fold=0, backbone=own_parts()["backbone"])
    assert "other weights" not in capsys.readouterr().err
    api.train(run=path, fold=0, backbone=small_backbone())
    assert "other weights" in capsys.readouterr().err


def test_another_process_needs_the_plugin_and_scores_alike_on_the_other_engine(own, cohort, scores, tmp_path):
    command = [
        "-m",
        "ciffnet.predict",
        "--run",
        own.path,
        "--records",
        cohort / "records",
        "--out",
        tmp_path / "s.csv",
    ]
    refused = python(*command, cwd=ROOT, env=environment_of(OTHER_ENGINE))
    assert refused.returncode == 2 and "--plugin tests.own_parts" in refused.stderr
    done = python(*command, "--plugin", "tests.own_parts", cwd=ROOT, env=environment_of(OTHER_ENGINE))
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(pd.read_csv(tmp_path / "s.csv")["target"], scores, atol=1e-5)


@pytest.mark.parametrize(
    "form", ["keras", "savedmodel", "onnx"] if ENGINE == "tensorflow" else ["keras", "savedmodel"]
)
def test_exports_equal_predict(own, cohort, scores, tmp_path, form, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)  # Under JAX, the other process then finds TensorFlow.
    path = api.export(
        own.path, tmp_path / ("model" if form == "savedmodel" else f"model.{form}"), format=form
    )
    names, inputs = api.model_inputs(own.path, records=cohort / "records")[0]
    if form == "keras":
        from tests import own_parts as module

        found = keras.saving.load_model(path, custom_objects=vars(module))(inputs)["probability"]
    elif form == "onnx":
        import onnxruntime

        [found] = onnxruntime.InferenceSession(path).run(["probability"], inputs)
    else:  # It needs neither ciffnet nor the user's classes.
        np.save(tmp_path / "images.npy", inputs["primary"].astype(np.uint8))
        program = (
            "import numpy, tensorflow as tf;"
            "model = tf.saved_model.load('model').signatures['serving_default'];"
            "print(model(images=numpy.load('images.npy'))['probability'].numpy().tolist())"
        )
        found = json.loads(python("-c", program, cwd=tmp_path).stdout)
    np.testing.assert_allclose(found, scores[names], atol=1e-4)


def test_the_command_takes_a_keras_file_and_classes_by_name(cohort, tmp_path):
    small_backbone().save(tmp_path / "cnn.keras")
    (tmp_path / "recipe.toml").write_text(
        'mksa = false\nwidth = 8\nviews = 1\nloss = "Squared"\n'
        '[optimizer]\nclass_name = "SGD"\nconfig = {learning_rate = 0.02}\n'
    )
    command = [
        "-m",
        "ciffnet.train",
        "--records",
        cohort / "records",
        "--backbone",
        "cnn.keras",
        "--config",
        "recipe.toml",
    ]
    command += [
        "--set",
        'fusion={class_name="MeanDistance", config={units=6}}',
        "--epochs",
        "0,1,0",
        "--fold",
        0,
        "--phase",
        2,
    ]
    done = python(*command, "--plugin", ROOT / "tests/own_parts.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    (tmp_path / "cnn.keras").unlink()  # The run has all that it needs of it.
    model = api.load(tmp_path / "runs/default")
    assert model.get_layer("fusion").units == 6 and model.get_layer("backbone").output.shape[1:] == (8, 8, 6)
    assert pd.read_csv(tmp_path / "runs/default/fold0/phase2/history.csv")["learning_rate"][
        0
    ] == pytest.approx(0.02)


@pytest.mark.parametrize(
    "planted",
    [
        {"module": "planted", "class_name": "Planted", "registered_name": "Planted"},
        {"module": "planted", "class_name": "function", "config": "run"},
        {"module": "keras.layers", "class_name": "Lambda"},
    ],
)
def test_opening_a_run_imports_and_runs_nothing_that_it_names(own, tmp_path, planted, monkeypatch):
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    description = shutil.copytree(own.path, tmp_path / "run") / "run.json"
    stored = json.loads(description.read_text())
    stored["config"]["fusion"] |= planted
    description.write_text(json.dumps(stored))
    with pytest.raises(api.InputError):
        api.load(description.parent)
    assert not (tmp_path / "ran").exists()


NAMESAKE = """
import sys, keras
from ciffnet import api

class Contrast(keras.Layer):
    def call(self, primary, context, present):
        return primary - keras.ops.sum(context, axis=1)

if __name__ == "__main__":
    run = api.train(sys.argv[1], fusion=Contrast(), epochs=(0, 1, 0), fold=0)
    api.predict(run.path, records=sys.argv[1], out="expected.csv")
"""


def test_a_scripts_class_is_found_as_a_plugin_and_never_taken_for_ciffnets_namesake(tmp_path):
    table, vectors = odd_vectors(10, 3)
    api.prepare(features=vectors, table=table, out=tmp_path / "records", folds=2)
    (tmp_path / "script.py").write_text(NAMESAKE)
    assert python("script.py", "records", cwd=tmp_path).returncode == 0
    with pytest.raises(api.InputError, match="--plugin FILE.py"):
        api.load(tmp_path / "runs/default")
    done = python("-m", "ciffnet.predict", "--records", "records", "--plugin", "script.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "submission.csv").read_text() == (tmp_path / "expected.csv").read_text()


class Faulty(keras.Layer):
    def __init__(self, fault, **kwargs):
        super().__init__(**kwargs)
        self.fault = fault

    def call(self, primary, context, present):
        if self.fault == "adds a loss":
            self.add_loss(ops.sum(primary))
        return {
            "unpooled": context,
            "ignores the mask": ops.mean(context, axis=1),
            "divides by zero": ops.sum(context, axis=1) / ops.sum(present, axis=1, keepdims=True),
        }.get(self.fault, primary)


class Forgetful(MeanDistance):
    def get_config(self):
        return {}


class OneNumber(keras.losses.Loss):
    def call(self, labels, logits):
        return ops.mean(ops.square(labels - logits))


def sequential(*more):
    return keras.Sequential([keras.Input((None, None, 3)), layers.Conv2D(2, 3), *more])


@pytest.mark.parametrize(
    ("part", "make", "expected"),
    [
        (
            "backbone",
            lambda: sequential(layers.GlobalAveragePooling2D()),
            r"\(batch, height, width, channels\)",
        ),
        (
            "backbone",
            lambda: keras.Model(images := keras.Input((64, 64, 3)), layers.ReLU()(images)),
            r"\(batch, 32, 32, 3\)",
        ),
        ("backbone", lambda: sequential(layers.Lambda(lambda x: x)), "Lambda"),
        ("backbone", lambda: "absent.keras", "does not exist"),
        ("fusion", lambda: Faulty("unpooled"), r"\(P, any width\).*gives \(3, 5, 8\)"),
        ("fusion", lambda: CFF(), r"primary \(P, 8\)"),
        ("fusion", lambda: Faulty("ignores the mask"), "empty slots"),
        ("fusion", lambda: Faulty("divides by zero"), "no siblings"),
        ("fusion", lambda: Faulty("adds a loss"), "add_loss"),
        ("fusion", lambda: Forgetful(units=9), "units"),
        ("fusion", lambda: MeanDistance, "instance"),
        ("fusion", lambda: "Unheard", "--plugin"),
        ("loss", lambda: OneNumber(), r"\(P,\)"),
        ("loss", lambda: keras.losses.BinaryFocalCrossentropy(), "from_logits"),
        ("optimizer", lambda: keras.optimizers.Adam(use_ema=True), "weight_average"),
        (
            "optimizer",
            lambda: keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(1.0, 9)),
            "schedule",
        ),
    ],
)
def test_an_unusable_part_is_refused_before_anything_is_written(cohort, tmp_path, part, make, expected):
    with pytest.raises(api.InputError, match=expected):
        api.train(cohort / "records", tmp_path / "run", **RECIPE | {"backbone": "tiny", part: make()})
    assert not (tmp_path / "run").exists()


class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.convolution = layers.Conv2D(3, 4, 4)

    def build(self, shape):
        self.convolution.build(shape)

    def call(self, images):
        return self.convolution(images / 255)


@pytest.mark.parametrize(
    "make",
    [small_backbone, Subclassed, lambda: keras.applications.MobileNetV3Small(None, 0.75, True, False, None)],
)
def test_a_model_gives_the_maps_of_the_users_backbone(make, monkeypatch):
    if (
        ENGINE == "jax"
    ):  # Keras's Rescaling would take the entry that blocks TensorFlow for TensorFlow itself.
        monkeypatch.delitem(sys.modules, "tensorflow")
    backbone, images = make(), np.random.default_rng(0).uniform(0, 255, (2, 32, 32, 3)).astype("float32")
    model = build_single_image(backbone=backbone, size=32, mksa=False)
    np.testing.assert_allclose(model.get_layer("backbone")(images), backbone(images), rtol=1e-4, atol=1e-6)


class Attending(keras.Layer):
    def call(self, primary, context, present):
        weights = present / ops.maximum(ops.sum(present, axis=1, keepdims=True), 1)
        return ops.sum(context * weights[..., None], axis=1), weights


def test_a_fusion_may_give_its_attention():
    model = build_ciffnet(backbone="tiny", size=16, mksa=False, fusion=Attending())
    images = np.zeros((3, 16, 16, 3), "float32")
    outputs = model({"primary": images[:2], "context": images, "index": np.array([[1, 2], [0, -1]])})
    np.testing.assert_allclose(outputs["attention"], [[0.5, 0.5], [1, 0]])
