"""timm's own feature maps, which the tests of its models compare with. This imports nothing of ours.

`python timm_reference.py hub` prints tests/fixtures/timm.json.
`python timm_reference.py ARCHITECTURE FOLDER` saves a model with random weights, and its `maps.npy`.
"""

import json
import sys
from pathlib import Path

import numpy as np

SERVED = (
    "tf_efficientnet_b0.ns_jft_in1k",
    "tf_efficientnet_b3.ns_jft_in1k",
    "tf_efficientnetv2_b0.in1k",
    "tf_efficientnetv2_s.in21k",
    "convnext_tiny.fb_in22k",
)
SIZE = 100  # Its halves are both even and odd, which are padded differently.
_y, _x, _channel = np.mgrid[:SIZE, :SIZE, :3]
IMAGES = (127.5 + 127.5 * np.sin(_x * _y / 300 + _y / 5 + 2 * _channel))[None].astype("float32")


def sample(maps):
    """Some values from every place and from all over the channels."""
    return np.ravel(maps)[:: np.size(maps) // 100 | 1]


def maps_of(model):
    import torch

    scaled = (IMAGES / 255 - model.pretrained_cfg["mean"]) / model.pretrained_cfg["std"]
    with torch.inference_mode():
        maps = model.eval().forward_features(torch.tensor(scaled).float().permute(0, 3, 1, 2))
    return maps.permute(0, 2, 3, 1).numpy()


def print_served():
    import timm

    for number, name in enumerate(SERVED):
        maps = maps_of(timm.create_model(f"hf_hub:timm/{name}", pretrained=True))
        values = [round(value, 5) for value in sample(maps).tolist()]
        entry = json.dumps({"shape": maps.shape, "range": float(np.ptp(maps)), "sample": values})
        print(f'{"," if number else "{"}"{name}": {entry}')
    print("}")


def save_random(architecture, folder):
    import timm
    import torch

    torch.manual_seed(0)
    model = timm.create_model(architecture)
    for name, tensor in model.state_dict().items():  # These start as constants, which would hide a mix-up.
        if tensor.ndim == 1:
            is_a_scale = name.endswith(("weight", "running_var"))
            tensor.uniform_(*((0.7, 1.0) if is_a_scale else (-0.1, 0.1)))
        if name.endswith("bn3.weight") and architecture.endswith("_l"):
            tensor *= 0.5  # Else its 79 blocks blow rounding errors up, until timm disagrees with itself.
    timm.models.save_for_hf(model, folder, safe_serialization=True)
    np.save(Path(folder, "maps.npy"), maps_of(model))


if __name__ == "__main__":
    print_served() if sys.argv[1] == "hub" else save_random(*sys.argv[1:])
