from pathlib import Path

import keras
import numpy as np
import pytest

from ciffnet.api import InputError
from ciffnet.config import Config
from ciffnet.models.backbones import fetch_backbone
from ciffnet.models.builders import new_network
from ciffnet.runs import weights

# Each weight of EfficientNet-B0 as Keras calls it, in the order in which version 1 stored them.
VERSION_1_ORDER = (Path(__file__).parent / "efficientnet-b0-v1.txt").read_text().split()


def test_names_do_not_depend_on_what_the_process_built_before():
    def names():
        return list(weights.named(new_network(3, {"backbone": "tiny", "size": 32}).layers, seeds=True))

    first = names()
    keras.layers.Conv2D(1, 1), keras.layers.BatchNormalization(), keras.layers.Dropout(0.1)
    assert names() == first
    assert {"ccff/bff/unit_2/compare/kernel", "backbone/tiny/conv2d#2/kernel"} <= set(first)


def test_an_application_opens_from_version_1s_order_and_from_names_in_any_order(tmp_path):
    backbone = fetch_backbone(Config(backbone="efficientnet-b0", weights="none", size=32))[0]
    variables, by_path = weights.named({"backbone": backbone}), {v.path: v for v in backbone.weights}
    numbered = {f"backbone/{n}": np.full(by_path[path].shape, n) for n, path in enumerate(VERSION_1_ORDER)}
    weights.restore(variables, numbered, tmp_path)
    assert [by_path[path].numpy().max() for path in VERSION_1_ORDER] == list(range(len(by_path)))

    stored = {name: -array for name, array in reversed(weights.snapshot(variables).items())}
    weights.restore(variables, stored, tmp_path)
    assert [-by_path[path].numpy().max() for path in VERSION_1_ORDER] == list(range(len(by_path)))
    del stored["backbone/efficientnetb0/top_bn/gamma"]
    with pytest.raises(InputError, match="do not fit the backbone"):
        weights.restore(variables, stored, tmp_path)


def test_version_1s_loss_scale_opens(tmp_path):
    variables = {"loss_scale/steps": keras.Variable(0.0), "loss_scale/scale": keras.Variable(1.0)}
    weights.restore(variables, {"loss_scale/0": np.float32(7), "loss_scale/1": np.float32(1024)}, tmp_path)
    assert weights.snapshot(variables) == {"loss_scale/steps": 7, "loss_scale/scale": 1024}
