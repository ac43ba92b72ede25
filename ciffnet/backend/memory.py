"""The memory plan: the fastest form of a training step that fits. docs/training.md describes the forms."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import keras
import numpy as np

from ciffnet.backend.backbone_pass import BackbonePass, Plan
from ciffnet.models.network import is_backbone
from tfrecords_tools._support.errors import InputError

# The first four constants are fitted to peaks measured on a CPU, and err a little on the high side.
_PROCESS_BYTES = 1.7e9  # the engine and its graphs; on a GPU, the CUDA context and cuDNN's workspace
_SLACK = 1.25  # the allocator's gaps
_WEIGHT_COPIES = 8  # the weight, its folded form, gradients, Adam's two moments and the checkpoint's copies
_KEPT_STEPS_BYTES = 0.7e9  # the graphs of the other phases' steps, which have their own weight copies too
_BATCH_COPIES = 6  # batches that are loaded ahead, or are being warped


class StepSize(NamedTuple):
    """What one device holds in a step."""

    passes: tuple[int, ...]  # the images of each backbone pass that needs a gradient
    weights: int  # the number of weights in the whole network
    head_values: int = 0  # the other layers' activations per image, which no plan reduces
    beside_other_steps: bool = False  # whether the other phases' steps are kept, for the next fold


class MemoryPlan(NamedTuple):
    plan: Plan
    gb: float  # the expected peak
    description: str


class Footprint:
    """The bytes per image of each of a backbone's blocks in training."""

    def __init__(self, backbone: BackbonePass, value_bytes: int) -> None:
        self.backbone, blocks = backbone, backbone.blocks
        self.image = 4 * blocks[0].input.size
        self.inputs = value_bytes * np.array([block.input.size for block in blocks])
        self.kept = value_bytes * np.array([sum(map(backbone.kept_values, block.nodes)) for block in blocks])
        # The gradients that go into and come out of the block's largest operation.
        self.passing = 2 * value_bytes * np.array([block.largest for block in blocks])

    def per_image(self, recomputed: int) -> float:
        """Return the peak bytes per image, which are reached in some block's backward pass."""
        held = np.where(np.arange(len(self.kept)) < recomputed, self.inputs, self.kept)
        by_earlier_blocks = held.cumsum() - held
        return float((by_earlier_blocks + self.inputs + self.kept + self.passing).max())

    def peak_gb(self, size: StepSize, plan: Plan) -> float:
        at_once = sum(math.ceil(images / plan.chunks) for images in size.passes)
        fixed = _PROCESS_BYTES + 4 * _WEIGHT_COPIES * size.weights
        if size.beside_other_steps:
            fixed += _KEPT_STEPS_BYTES + 4 * _WEIGHT_COPIES * size.weights
        batches = (_BATCH_COPIES * self.image + 4 * _SLACK * size.head_values) * sum(size.passes)
        return (fixed + batches + _SLACK * at_once * self.per_image(plan.recomputed)) / 1e9

    def choose_plan(self, size: StepSize, memory_gb: float) -> MemoryPlan:
        backbone, most = self.backbone, max(size.passes)
        for plan in _by_speed(len(backbone.blocks), most, backbone.updates_statistics):
            if (gb := self.peak_gb(size, plan)) <= memory_gb:
                return MemoryPlan(plan, gb, _describe(plan, backbone))
        needs = f"Training needs about {gb:.1f} GB, and memory_gb is {memory_gb:g}."
        if backbone.updates_statistics:
            raise InputError(
                f"{needs} The batch cannot be split, since BatchNorm would then learn otherwise. Raise "
                "memory_gb if the device has more, lower --batch-size, or give --set probe=true, which fixes "
                "BatchNorm's statistics."
            )
        raise InputError(
            f"{needs} Raise it if the device has more, or choose a smaller --backbone or --size."
        )


def values_outside_backbones(model: keras.Model) -> int:
    """Count a model's activations per image, leaving out those of its backbones."""
    total = 0
    # Keras has no public way to list the calls in a model, and a layer may be called several times.
    for call in (call for level in model._nodes_by_depth.values() for call in level):
        if call.is_input or is_backbone(call.operation.name):
            continue
        if isinstance(call.operation, keras.Function):
            total += values_outside_backbones(call.operation)
        else:
            total += sum(math.prod(side or 1 for side in made.shape[1:]) for made in call.outputs)
    return total


def _by_speed(blocks: int, images: int, updates_statistics: bool) -> Iterator[Plan]:
    """Yield the plans from the fastest to the one that needs the least memory."""
    if updates_statistics:  # Chunks would shrink the batch that BatchNorm sees, and so change the result.
        yield from (Plan(recomputed) for recomputed in range(blocks + 1))
        return
    # Chunks are as fast as recomputing, with a more predictable peak.
    for recomputed in 0, blocks:
        yield from (Plan(recomputed, chunks) for chunks in range(2 if recomputed else 1, images + 1))


def _describe(plan: Plan, backbone: BackbonePass) -> str:
    forms = []
    if plan.recomputed:
        forms.append(f"{plan.recomputed} of {len(backbone.blocks)} blocks recomputed")
    if plan.chunks > 1:
        forms.append(f"{plan.chunks} chunks")
    return ", ".join(forms) or "whole batches"
