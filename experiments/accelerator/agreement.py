"""One step on this machine's devices against the same step on its CPU."""

from dataclasses import replace

import keras
import numpy as np

from experiments.accelerator.processes import in_own_process
from experiments.benchmark.ours import Ours
from experiments.benchmark.timing import Row, Setup

# Gradients may differ by this share of their length: on a recent GPU, TensorFlow rounds products to 19 bits.
_FLOAT32_GRADIENT = 0.02
_MIXED_LOSS = 0.05
_ONLY_THE_CPU = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "-1"}


def one_step(setup: Setup, precision: str, xla: bool) -> tuple[float, np.ndarray]:
    """The loss of a warped batch, and Adam's first moments after it, which are a tenth of the gradient."""
    ours = Ours(setup, {"batch_size": 16, "precision": precision, "xla": xla})
    keras.utils.set_random_seed(0)
    training = ours.on_images(1)
    for layer in training.step.network.layers["backbone"]._flatten_layers():
        if isinstance(layer, keras.layers.Dropout):  # TensorFlow draws other masks under XLA.
            layer.rate = 0.0
    loss = training.fed(1)
    return loss, np.concatenate([one.numpy().ravel() for one in training.step.optimizer.slots["momentum"]])


def agreement(setup: Setup, precision: str) -> Row:
    """On a smaller model than the other rows', since a CPU must take the step too."""
    small = replace(setup, scratch=setup.scratch / "agreement", stored_images=32)
    if not setup.quick:
        small = replace(small, backbone="efficientnet-b0", size=128)
    cpu_loss, cpu_gradient = in_own_process(one_step, small, "float32", False, environment=_ONLY_THE_CPU)
    figures = {}
    for policy in dict.fromkeys(("float32", precision)):
        loss, gradient = one_step(small, policy, True)
        figures[f"{policy}_loss_error"] = abs(loss / cpu_loss - 1)
        error = np.linalg.norm(gradient - cpu_gradient) / np.linalg.norm(cpu_gradient)
        figures[f"{policy}_gradient_error"] = float(error)
    agrees = (
        figures["float32_gradient_error"] < _FLOAT32_GRADIENT
        and figures[f"{precision}_loss_error"] < _MIXED_LOSS
    )
    return {"figures": figures, "agrees": bool(agrees)}
