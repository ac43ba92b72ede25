"""No test here downloads: where Keras would, it is handed a local file."""

import json
import os
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from ciffnet.api import InputError
from ciffnet.config import APPLICATIONS, Config, check_backbone, parse_settings
from ciffnet.models.backbones import REGISTRY, TORCH, BackboneSpec, fetch_backbone, rebuild_backbone
from ciffnet.models.backbones.depths import at_depths
from ciffnet.runs import weights as weights_by_name
from tests.making import python, scramble

IMAGES = np.random.default_rng(0).uniform(0, 255, (2, 32, 32, 3)).astype("float32")
GET_FILE = "keras.src.utils.file_utils.get_file"


def assert_alike(ours, theirs):
    """Random weights give tiny features, so the tolerance is relative to the largest."""
    np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max(), rtol=0)


def fetch(name, weights, size, beside=(), **settings):
    return fetch_backbone(Config(backbone=name, weights=weights, size=size, beside=beside, **settings))


def restored(model, spec):
    again = rebuild_backbone(BackboneSpec.model_validate_json(json.dumps(spec.model_dump())))
    stored = weights_by_name.snapshot(weights_by_name.named({"backbone": model}))
    weights_by_name.restore(weights_by_name.named({"backbone": again}), stored, "memory")
    return again


def assert_trains(model, images):
    """Gradients reach the first layer in a graph that does not know its batch size."""

    @tf.function(input_signature=[tf.TensorSpec((None, *images.shape[1:]))], autograph=False)
    def gradient(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(x, training=True)[..., 0])
        return tape.gradient(loss, next(v for v in model.trainable_weights if v.ndim == 4).value)

    assert 0 < np.abs(gradient(images)).max() < np.inf


def test_the_settings_know_each_row_of_the_registry():
    assert tuple(REGISTRY) == APPLICATIONS
    assert all(hasattr(keras.applications, row.constructor) for row in REGISTRY.values())
    with pytest.raises(InputError, match="convnext-xlarge.*vgg16"):
        check_backbone(Config(backbone="convnext"))
    with pytest.raises(InputError, match="efficientnet-b0 to -b7 only"):
        check_backbone(Config(backbone="efficientnetv2-s", weights="noisy-student"))


@pytest.mark.parametrize(
    "name", [name for name in REGISTRY if name.startswith(("efficientnetv2", "convnext"))]
)
def test_scaling_is_what_keras_puts_before_the_stem(name, monkeypatch):
    """Keras's constructor is stopped at its first convolution, which spares building the rest."""

    class StemReached(Exception):
        pass

    def stop(layer, inputs):
        raise StemReached(inputs)

    def before_stem(**options):
        images = keras.Input((32, 32, 3))
        with pytest.raises(StemReached) as reached:
            getattr(keras.applications, row.constructor)(False, weights=None, input_tensor=images, **options)
        return keras.Model(images, keras.layers.Identity()(reached.value.args[0]))

    row = REGISTRY[name]
    for first in (keras.layers.Conv2D, keras.Sequential):
        monkeypatch.setattr(first, "__call__", stop)
    shape = {"input_shape": (32, 32, 3)}
    ours = before_stem(**shape, **row.options)(IMAGES * row.scaling["scale"] + row.scaling["offset"])
    np.testing.assert_allclose(ours, before_stem(**shape)(IMAGES), atol=1e-5)


@pytest.mark.parametrize("name", ["efficientnetv2-b0", "convnext-tiny"])
def test_a_file_from_keras_gives_the_features_of_keras(name, tmp_path):
    build, path = getattr(keras.applications, REGISTRY[name].constructor), str(tmp_path / "a.weights.h5")
    source = build(include_top=False, weights=None, input_shape=(32, 32, 3))
    for variable in source.weights:
        if "layer_scale" in variable.path:  # ConvNeXt's blocks start with almost no effect.
            variable.assign(np.ones(variable.shape))
    source.save_weights(path)
    model = restored(*fetch(name, path, 32))
    assert_alike(model(IMAGES), source(IMAGES))
    assert all(getattr(layer, "groups", 1) == 1 for layer in model.layers[-1].layers)


def test_efficientnet_is_the_same_downloaded_from_a_path_and_restored(tmp_path, monkeypatch):
    options, path = {"include_top": False, "input_shape": (32, 32, 3)}, str(tmp_path / "b0.weights.h5")
    source = keras.applications.EfficientNetB0(weights=None, **options)
    statistics = next(layer for layer in source.layers if isinstance(layer, keras.layers.Normalization))
    statistics.set_weights([np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225]), np.array(0)])
    source.save_weights(path)
    monkeypatch.setattr(GET_FILE, lambda *args, **kwargs: path)
    expected = keras.applications.EfficientNetB0(weights="imagenet", **options)(IMAGES)
    for weights in ("imagenet", path):
        model, spec = fetch("efficientnet-b0", weights, 32)
        assert_alike(model(IMAGES), expected)
    assert_alike(restored(model, spec)(IMAGES), expected)


@pytest.mark.parametrize(
    ("name", "family"), [("densenet121", "densenet"), ("resnet50", "resnet50"), ("vgg16", "vgg16")]
)
def test_the_stem_sees_what_its_weights_were_trained_on(name, family):
    model, spec = fetch(name, "none", 32)
    expected = getattr(keras.applications, family).preprocess_input(IMAGES.copy())
    np.testing.assert_allclose(model.get_layer("scaling")(IMAGES), expected, atol=1e-4)
    assert spec.map_shape[:2] == (1, 1)


def test_a_stored_noisy_student_has_its_packages_features_and_names_of_weights():
    package = pytest.importorskip("efficientnet.tfkeras")
    source = package.EfficientNetB0(include_top=False, weights=None, input_shape=(32, 32, 3))
    spec = BackboneSpec(name="efficientnet-b0", size=32, scaling=TORCH, noisy_student=True)
    model = rebuild_backbone(spec)
    model.set_weights(source.get_weights())
    assert_alike(restored(model, spec)(IMAGES), source(package.preprocess_input(IMAGES.copy())))
    # Earlier releases stored the package's own model.
    released = keras.Model(model.input, source(model.input))
    for seeds in False, True:
        assert list(weights_by_name.named({"backbone": model}, seeds)) == list(
            weights_by_name.named({"backbone": released}, seeds)
        )


def test_a_noisy_student_file_gives_its_packages_features(tmp_path):
    package, path = pytest.importorskip("efficientnet.tfkeras"), str(tmp_path / "noisy-student_notop.h5")
    source = package.EfficientNetB0(include_top=False, weights=None, input_shape=(32, 32, 3))
    source.save(path)  # The published files have this older HDF5 layout.
    expected = source(package.preprocess_input(IMAGES.copy()))
    assert_alike(restored(*fetch("efficientnet-b0", path, 32))(IMAGES), expected)


def test_a_failed_download_names_the_way_out(monkeypatch):
    def offline(*args, **kwargs):
        raise Exception("URL fetch failure")

    monkeypatch.setattr(GET_FILE, offline)
    with pytest.raises(InputError, match=r"--weights PATH\|none"):
        fetch("vgg16", "imagenet", 32)
    with pytest.raises(InputError, match="--backbone hf://timm/tf_efficientnet_b0.ns_jft_in1k"):
        fetch("efficientnet-b0", "imagenet", 32)


def test_a_transformer_preset_gives_its_patch_grid(tmp_path, capsys):
    hub = pytest.importorskip("keras_hub")
    sizes = {"num_layers": 1, "hidden_dim": 8, "num_heads": 2, "intermediate_dim": 8}
    core = hub.models.DINOV2Backbone(
        patch_size=8, image_shape=(32, 32, 3), position_embedding_shape=(32, 32), **sizes
    )
    core.save_to_preset(str(tmp_path))
    model, spec = fetch(str(tmp_path), "imagenet", 32)
    assert "does not state its input scaling" in capsys.readouterr().err
    scaled = keras.applications.imagenet_utils.preprocess_input(IMAGES.copy(), mode="torch")
    expected = np.reshape(core({"images": scaled})[:, 1:], (2, 4, 4, 8))
    assert_alike(restored(model, spec)(IMAGES), expected)
    assert fetch(str(tmp_path), "imagenet", 35)[1].map_shape == (4, 4, 8)
    with pytest.raises(InputError, match="serialised objects"):
        rebuild_backbone(spec.model_copy(update={"hub_config": {"x": {"class_name": "Lambda"}}}))


@pytest.mark.parametrize("kind", ["DINOV2", "ViT", "DeiT"])
def test_an_earlier_depth_is_a_shorter_transformer_with_the_same_weights(kind):
    build = getattr(pytest.importorskip("keras_hub").models, f"{kind}Backbone")
    sizes = {"image_shape": (32, 32, 3), "patch_size": 8, "hidden_dim": 8, "num_heads": 2}
    sizes["mlp_dim" if kind == "ViT" else "intermediate_dim"] = 8
    whole, half = scramble(build(num_layers=2, **sizes)), build(num_layers=1, **sizes)
    weights = whole.get_weights()
    half.set_weights(weights[: len(half.weights) - 2] + weights[-2:])  # The last two are the last norm's.
    for ours, reference in zip(at_depths(whole, 2, kind)(IMAGES / 255), (half, whole), strict=True):
        assert_alike(ours, reference(keras.tree.pack_sequence_as(reference.input, [IMAGES / 255])))


@pytest.mark.parametrize(("depths", "blocks"), [(1, [4]), (2, [2, 4])])
def test_dinov3_is_pooled_at_its_own_depths(depths, blocks, tmp_path):
    models = pytest.importorskip("keras_hub").models
    if not hasattr(models, "DINOV3Backbone"):
        pytest.skip("This KerasHub has no DINOv3.")
    sizes = {"patch_size": 8, "num_layers": 4, "hidden_dim": 16, "num_heads": 2, "intermediate_dim": 8}
    core = scramble(models.DINOV3Backbone(image_shape=(32, 32, 3), apply_layernorm=True, **sizes))
    core.save_to_preset(str(tmp_path))
    (tmp_path / "preprocessor_config.json").write_text('{"do_normalize": false}')
    stages = keras.Model(core.inputs[0], [core.pyramid_outputs[f"stage{n}"] for n in blocks])
    expected = []
    for tokens in map(np.asarray, keras.tree.flatten(stages(IMAGES / 255))):
        expected += [tokens[:, 0], tokens[:, -16:].mean(axis=1)]
    expected.append(np.reshape(core({"pixel_values": IMAGES / 255})[:, -16:], (2, -1)))
    model = restored(*fetch(str(tmp_path), "imagenet", 32, depths=depths, pooling=("class", "mean")))
    assert_alike(model(IMAGES), np.hstack(expected))
    assert_trains(model, IMAGES)


@pytest.mark.parametrize(
    ("kind", "width", "leading"), [("ViT", "mlp_dim", 1), ("DeiT", "intermediate_dim", 2)]
)
@pytest.mark.filterwarnings("ignore:Skipping nested container")  # It holds no weights, as the outputs show.
def test_a_vit_at_another_size_has_its_positions_resampled(kind, width, leading, tmp_path):
    build = getattr(pytest.importorskip("keras_hub").models, f"{kind}Backbone")
    sizes = {"patch_size": 8, "num_layers": 1, "hidden_dim": 8, "num_heads": 2, width: 8}
    source, expected = (build(image_shape=(side, side, 3), **sizes) for side in (24, 32))
    source.save_to_preset(str(tmp_path))
    stated = {"image_mean": [0.2, 0.4, 0.6], "image_std": [0.5, 0.3, 0.1]}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(stated))
    for stored, variable in zip(source.weights, expected.weights, strict=True):
        value = stored.numpy()
        if "position" in stored.path:
            rows = value.reshape(-1, 8)
            planes = [Image.fromarray(plane.reshape(3, 3)) for plane in rows[leading:].T]
            grid = np.stack([plane.resize((4, 4), Image.Resampling.BICUBIC) for plane in planes], -1)
            value = np.concatenate([rows[:leading], grid.reshape(16, 8)]).reshape(variable.shape)
        variable.assign(value)
    tokens = expected((IMAGES / 255 - stated["image_mean"]) / stated["image_std"])
    expected.save_weights(tmp_path / "resized.weights.h5")
    for weights in ("imagenet", tmp_path / "model.weights.h5", tmp_path / "resized.weights.h5"):
        model = restored(*fetch(str(tmp_path), str(weights), 32))
        assert_alike(model(IMAGES), np.reshape(tokens[:, leading:], (2, 4, 4, 8)))
    assert_trains(model, IMAGES)


FETCH_WITHOUT_TENSORFLOW = """
import sys
sys.modules["tensorflow"] = sys.modules["tensorflow_text"] = None
import numpy as np
from ciffnet.config import Config
from ciffnet.models.backbones import fetch_backbone
for size in 16, 56:
    model, _ = fetch_backbone(Config(backbone=sys.argv[1], weights="imagenet", size=size))
    np.save(f"{sys.argv[1]}/{size}.npy", next(v for v in model.weights if "position" in v.path).numpy())
"""


@pytest.mark.filterwarnings("ignore:Skipping nested container")
def test_jax_alone_shrinks_and_enlarges_positions_as_tensorflow_does(tmp_path):
    build = pytest.importorskip("keras_hub", "0.32").models.ViTBackbone  # Earlier ones need TensorFlow.
    source = build(image_shape=(40, 40, 3), patch_size=8, num_layers=1, hidden_dim=8, num_heads=2, mlp_dim=8)
    source.save_to_preset(str(tmp_path))
    done = python("-c", FETCH_WITHOUT_TENSORFLOW, tmp_path, env=os.environ | {"KERAS_BACKEND": "jax"})
    assert done.returncode == 0, done.stderr
    stored = next(v for v in source.weights if "position" in v.path).numpy().reshape(-1, 8)
    for side in 2, 7:
        expected = tf.image.resize(stored[1:].reshape(5, 5, 8), (side, side), "bicubic", antialias=True)
        found = np.load(tmp_path / f"{8 * side}.npy").reshape(-1, 8)
        np.testing.assert_allclose(found[1:].reshape(side, side, 8), expected, atol=1e-6)
        np.testing.assert_array_equal(found[0], stored[0])


@pytest.mark.parametrize(
    ("source", "hint"),
    [
        ("import tensorflow", "without TensorFlow: pip install tensorflow tensorflow-text"),
        ("import safetensors", r"pip install '.\[hub\]'"),
    ],
)
@pytest.mark.parametrize("when", ["imported", "loading"])
def test_a_preset_that_lacks_a_package_names_it(source, hint, when, tmp_path, monkeypatch):
    if when == "loading":
        source = f"class models:\n class Backbone:\n  def from_preset(name, **options): {source}"
    (tmp_path / "keras_hub.py").write_text(source)
    pytest.importorskip("keras_hub")
    monkeypatch.syspath_prepend(tmp_path)
    for name in "tensorflow", "safetensors":
        monkeypatch.setitem(sys.modules, name, None)  # The real ones are put back after the test.
    monkeypatch.delitem(sys.modules, "keras_hub")
    with pytest.raises(InputError, match=hint):
        fetch(str(tmp_path), "imagenet", 32)


def test_swin_takes_whole_windows_and_names_their_sizes(tmp_path):
    build = pytest.importorskip("keras_hub", minversion="0.27").models.SwinTransformerBackbone
    sizes = {"embed_dim": 4, "depths": (1, 1), "num_heads": (1, 2), "window_size": 2}
    source, expected = (build(image_shape=(side, side, 3), **sizes) for side in (16, 32))
    source.save_to_preset(str(tmp_path))
    expected.set_weights(source.get_weights())
    with pytest.raises(InputError, match="input scaling is unknown"):
        fetch(str(tmp_path), "imagenet", 32)
    (tmp_path / "preprocessor_config.json").write_text('{"do_normalize": false}')
    model = restored(*fetch(str(tmp_path), "imagenet", 32))
    assert_alike(model(IMAGES), np.reshape(expected(IMAGES / 255), (2, 4, 4, 8)))
    with pytest.raises(InputError, match="40 px.*--size 16, 32 or another multiple of 16"):
        fetch(str(tmp_path), "imagenet", 40)


def test_backbones_side_by_side_give_what_each_gives_alone(tmp_path):
    hub = pytest.importorskip("keras_hub")
    sizes = {"num_layers": 2, "hidden_dim": 8, "num_heads": 2, "intermediate_dim": 8}
    core = hub.models.ViTBackbone(
        image_shape=(32, 32, 3), patch_size=(8, 8), mlp_dim=sizes.pop("intermediate_dim"), **sizes
    )
    core.save_to_preset(str(tmp_path))
    pooled = {"depths": 2, "pooling": ("class", "mean"), "mksa": False}
    keras.utils.set_random_seed(0)
    first = fetch("tiny", "imagenet", 32, **pooled)[0]
    second = fetch(str(tmp_path), "imagenet", 32, **pooled)[0]
    keras.utils.set_random_seed(0)
    both = restored(*fetch("tiny", "imagenet", 32, [str(tmp_path)], **pooled))
    assert_alike(both(IMAGES), np.hstack([first(IMAGES), second(IMAGES)]))
    with pytest.raises(InputError, match=r"beside needs depths.*--set beside=\[\]"):
        check_backbone(Config(beside=("tiny",)))
    assert Config(beside=("tiny",)).updated(parse_settings(["beside=[]"])) == Config()
