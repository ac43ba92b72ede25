"""These download from Hugging Face, and are skipped where it cannot be reached.

Those with random weights need timm: name an interpreter that has it in CIFFNET_PYTORCH.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file

from ciffnet.api import InputError
from ciffnet.config import Config
from ciffnet.models.backbones import BackboneSpec, fetch_backbone, hub, rebuild_backbone
from ciffnet.models.backbones import timm as timm_models
from ciffnet.runs import weights
from tests.making import ENGINE
from tests.models import timm_reference
from tests.models.timm_reference import IMAGES, SERVED, SIZE, sample

BY_TIMM = json.loads((Path(__file__).parents[1] / "fixtures/timm.json").read_text())
B0 = SERVED[0]


def downloaded(name):
    try:
        hf_hub_download(f"timm/{name}", "config.json")
        return Path(hf_hub_download(f"timm/{name}", "model.safetensors")).parent
    except OSError as error:
        pytest.skip(f"Hugging Face does not serve {name} here: {error}")


def assert_as_timm(model, name):
    maps, expected = model.predict_on_batch(IMAGES), BY_TIMM[name]
    assert list(maps.shape) == expected["shape"]
    np.testing.assert_allclose(sample(maps), expected["sample"], atol=1e-4 * expected["range"], rtol=0)


@pytest.mark.parametrize("name", SERVED[1:] if ENGINE == "tensorflow" else SERVED[-1:])
def test_a_served_model_gives_timms_feature_map(name):
    downloaded(name)
    assert_as_timm(
        fetch_backbone(Config(backbone=f"hf://timm/{name}", weights="imagenet", size=SIZE))[0], name
    )


def test_noisy_student_is_timms_and_is_rebuilt_with_no_download(monkeypatch):
    downloaded(B0)
    model, spec = fetch_backbone(Config(backbone="efficientnet-b0", weights="noisy-student", size=SIZE))
    assert spec.revision == downloaded(B0).name
    monkeypatch.delattr(hub, "file")
    again = rebuild_backbone(BackboneSpec.model_validate_json(spec.model_dump_json()))
    stored = weights.snapshot(weights.named({"backbone": model}))
    weights.restore(weights.named({"backbone": again}), stored, "memory")
    assert_as_timm(again, B0)


@pytest.mark.parametrize("name", ["tf_efficientnet_lite0.in1k", "convnextv2_tiny.fcmae", "convnext_atto"])
def test_a_name_that_cannot_be_mapped_is_refused_with_those_that_can(name):
    with pytest.raises(
        InputError, match=f"hf://timm/{name} is a .*no model.*tf_efficientnetv2_s.*convnext_base"
    ):
        fetch_backbone(Config(backbone=f"hf://timm/{name}", weights="imagenet", size=SIZE))


def test_a_mistyped_name_gets_the_hubs_reason_and_no_word_of_the_connection():
    downloaded(B0)
    with pytest.raises(
        InputError, match="Hugging Face does not give .*tf_efficientnet_b0.ns_typo"
    ) as refusal:
        fetch_backbone(Config(backbone="hf://timm/tf_efficientnet_b0.ns_typo", weights="imagenet", size=SIZE))
    assert "Without a connection" not in str(refusal.value)


def test_a_folder_that_does_not_fit_is_never_half_loaded(tmp_path):
    folder = shutil.copytree(downloaded(B0), tmp_path / "saved")
    tensors = load_file(folder / "model.safetensors")
    tensors["blocks.9.0.conv.weight"] = tensors.pop("blocks.1.0.bn2.bias")
    tensors["conv_stem.weight"] = tensors["conv_stem.weight"][:, :1].copy()
    save_file(tensors, folder / "model.safetensors")
    faults = (
        "lacks blocks.1.0.bn2.bias; it also has blocks.9.0.conv.weight; it has other shapes for conv_stem"
    )
    with pytest.raises(InputError, match=faults):
        fetch_backbone(Config(backbone=str(folder), weights="imagenet", size=SIZE))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"model_args": {"act_layer": "relu", "num_classes": 2}})
    )
    with pytest.raises(InputError, match="model_args act_layer, which"):
        fetch_backbone(Config(backbone=str(folder), weights="imagenet", size=SIZE))


@pytest.mark.skipif(not os.environ.get("CIFFNET_PYTORCH"), reason="CIFFNET_PYTORCH is not set")
@pytest.mark.parametrize("architecture", timm_models.ARCHITECTURES)
def test_each_size_saved_by_timm_gives_its_feature_map(architecture, tmp_path):
    subprocess.run(
        [os.environ["CIFFNET_PYTORCH"], timm_reference.__file__, architecture, tmp_path], check=True
    )
    expected = np.load(tmp_path / "maps.npy")
    found = fetch_backbone(Config(backbone=str(tmp_path), weights="imagenet", size=SIZE))[0](IMAGES)
    (tmp_path / "model.safetensors").unlink()
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.ptp(expected), rtol=0)
