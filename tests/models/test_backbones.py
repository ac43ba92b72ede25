"""No test here downloads: where Keras would, it is handed a local file."""

import json

import keras
import numpy as np
import pytest

from ciffnet.api import InputError
from ciffnet.models.backbones import BackboneSpec, fetch_backbone, rebuild_backbone

IMAGES = np.random.default_rng(0).uniform(0, 255, (2, 32, 32, 3)).astype("float32")
GET_FILE = "keras.src.utils.file_utils.get_file"


def assert_alike(ours, theirs):
    """Random weights give tiny features, so the tolerance is relative to the largest."""
    np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max(), rtol=0)


def restored(model, spec):
    again = rebuild_backbone(BackboneSpec.model_validate_json(json.dumps(spec.model_dump())))
    again.set_weights(model.get_weights())
    return again


def test_efficientnet_is_the_same_downloaded_from_a_path_and_restored(tmp_path, monkeypatch):
    options, path = {"include_top": False, "input_shape": (32, 32, 3)}, str(tmp_path / "b0.weights.h5")
    source = keras.applications.EfficientNetB0(weights=None, **options)
    statistics = next(layer for layer in source.layers if isinstance(layer, keras.layers.Normalization))
    statistics.set_weights([np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225]), np.array(0)])
    source.save_weights(path)
    monkeypatch.setattr(GET_FILE, lambda *args, **kwargs: path)
    expected = keras.applications.EfficientNetB0(weights="imagenet", **options)(IMAGES)
    for weights in ("imagenet", path):
        model, spec = fetch_backbone("efficientnet-b0", weights, 32)
        assert_alike(model(IMAGES), expected)
    assert_alike(restored(model, spec)(IMAGES), expected)


@pytest.mark.parametrize(
    ("name", "family"), [("densenet121", "densenet"), ("resnet50", "resnet50"), ("vgg16", "vgg16")]
)
def test_the_stem_sees_what_its_weights_were_trained_on(name, family):
    model, spec = fetch_backbone(name, "none", 32)
    expected = getattr(keras.applications, family).preprocess_input(IMAGES.copy())
    np.testing.assert_allclose(model.get_layer("scaling")(IMAGES), expected, atol=1e-4)
    assert spec.map_shape[:2] == (1, 1)


def test_noisy_student_has_its_packages_scaling(monkeypatch):
    package = pytest.importorskip("efficientnet.tfkeras")
    build = package.EfficientNetB0
    monkeypatch.setattr(package, "EfficientNetB0", lambda weights, **options: build(weights=None, **options))
    model, spec = fetch_backbone("efficientnet-b0", "noisy-student", 32)
    np.testing.assert_allclose(
        model.get_layer("scaling")(IMAGES), package.preprocess_input(IMAGES.copy()), atol=1e-4
    )
    assert_alike(restored(model, spec)(IMAGES), model(IMAGES))


def test_a_failed_download_names_the_way_out(monkeypatch):
    def offline(*args, **kwargs):
        raise Exception("URL fetch failure")

    monkeypatch.setattr(GET_FILE, offline)
    with pytest.raises(InputError, match=r"--weights PATH\|none"):
        fetch_backbone("vgg16", "imagenet", 32)


def test_a_transformer_preset_gives_its_patch_grid(tmp_path):
    hub = pytest.importorskip("keras_hub")
    sizes = {"num_layers": 1, "hidden_dim": 8, "num_heads": 2, "intermediate_dim": 8}
    core = hub.models.DINOV2Backbone(
        patch_size=8, image_shape=(32, 32, 3), position_embedding_shape=(32, 32), **sizes
    )
    core.save_to_preset(str(tmp_path))
    model, spec = fetch_backbone(str(tmp_path), "imagenet", 32)
    scaled = keras.applications.imagenet_utils.preprocess_input(IMAGES.copy(), mode="torch")
    expected = np.reshape(core({"images": scaled})[:, 1:], (2, 4, 4, 8))
    assert_alike(restored(model, spec)(IMAGES), expected)
    assert fetch_backbone(str(tmp_path), "imagenet", 35)[1].map_shape == (4, 4, 8)
    with pytest.raises(InputError, match="serialised objects"):
        rebuild_backbone(spec.model_copy(update={"hub_config": {"x": {"class_name": "Lambda"}}}))
