"""Finds each convolution's padding, BatchNorm and activation in a graph, and runs them as one unit.

These forms are for a CPU in float32, which is where they were measured to help.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from ciffnet.backend.graph import Block, Node, TensorRef
from ciffnet.backend.tensorflow import kernels
from ciffnet.backend.tensorflow.kernels import read


@dataclass(eq=False)
class Unit:
    """A BatchNorm, with the convolution before it and the swish after it where there are such.

    It reads the layers' own variables, so stored weights do not depend on it.
    """

    norm: layers.BatchNormalization
    convolution: Any = None
    same: bool = False  # a padding layer before the convolution has become its "same" padding
    swish: bool = False
    pooling: layers.GlobalAveragePooling2D | None = None  # then the map's mean is a second output

    @property
    def variables(self) -> list[keras.Variable]:
        return [*(self.convolution.variables if self.convolution else ()), *self.norm.variables]

    def folds(self, training: bool) -> bool:
        """Whether BatchNorm goes into the kernel, so that it needs no pass of its own."""
        if not (self.convolution and training and self.norm.trainable):
            return self.convolution is not None
        channels, filters = self.convolution.kernel.shape[2:]
        return _is_pointwise(self.convolution) and channels <= min(filters // 4, 256)

    def __call__(
        self, x: tf.Tensor, gate: tf.Tensor | None = None, *, training: bool
    ) -> tf.Tensor | kernels.Pair:
        x = tf.cast(x, self.norm.compute_dtype)
        # The normalised map z is `kept` · scale + offset, so that swish's gradient need not keep z as well.
        scale_and_offset = tf.constant(1.0), tf.constant(0.0)
        if self.folds(training):
            kept = z = self._folded(x, gate, training)
        else:
            if self.convolution:
                x = self._convolve(x, *self._kernel_and_bias(), gate, training)
            if training and self.norm.trainable:
                kept = x
                z, scale_and_offset = kernels.batch_norm(self.norm, x)
            else:
                kept = z = self.norm(x, training=False)
        if not self.swish:
            return z
        if training:
            y, mean = kernels.swish(z, kept, *scale_and_offset)
        else:  # in this form TensorFlow merges it into the convolution
            mean = kernels.mean_over_map(y := z * tf.sigmoid(z))
        if self.pooling is None:
            return y
        return y, mean if self.pooling.keepdims else tf.reshape(mean, (-1, y.shape[-1]))

    def _kernel_and_bias(self) -> tuple[tf.Tensor, tf.Tensor | None]:
        layer = self.convolution
        return read(layer.kernel), read(layer.bias) if layer.use_bias else None

    def _folded(self, x: tf.Tensor, gate: tf.Tensor | None, training: bool) -> tf.Tensor:
        """The convolution, with BatchNorm's scale in its kernel and BatchNorm's offset as its bias."""
        norm, (kernel, bias) = self.norm, self._kernel_and_bias()
        if training and norm.trainable:
            x, (mean, variance) = kernels.centred_moments(x if gate is None else x * gate, kernel)
            kernels.move_statistics(norm, mean if bias is None else mean + bias, variance)
            scale, offset = kernels.affine(norm, tf.zeros_like(mean), variance)
            gate = None  # `x` has been gated already.
        else:
            mean = read(norm.moving_mean) if bias is None else read(norm.moving_mean) - bias
            scale, offset = kernels.affine(norm, mean, read(norm.moving_variance))
        per_output = tf.reshape(scale, (-1, kernel.shape[-1]))  # A depthwise kernel has a row per channel.
        return self._convolve(x, kernel * per_output, offset, gate, training)

    def _convolve(
        self, x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor | None, gate: tf.Tensor | None, training: bool
    ) -> tf.Tensor:
        layer, kernel = self.convolution, tf.cast(kernel, x.dtype)
        strides, padding = [1, *layer.strides, 1], "SAME" if self.same else layer.padding.upper()
        if gate is not None and training:
            y = kernels.gated_pointwise(x, kernel, gate)
        elif training and _is_pointwise(layer):
            return kernels.pointwise(x, kernel, bias)
        elif isinstance(layer, layers.Conv2D):
            if training and padding == "SAME" and x.shape[1] < layer.kernel_size[0]:
                # oneDNN's gradient is many times slower if it pads a map that is narrower than the kernel.
                x, padding = tf.pad(x, [[0, 0], *_same_pads(layer, x.shape[1:]), [0, 0]]), "VALID"
            y = tf.nn.conv2d(x if gate is None else x * gate, kernel, strides, padding)
        elif training and padding == "SAME" and layer.kernel_size[1] > 3:
            y = kernels.wide_depthwise(x, kernel, strides, [[0, 0], *_same_pads(layer, x.shape[1:]), [0, 0]])
        else:
            y = tf.nn.depthwise_conv2d(x, kernel, strides, padding)
        return y if bias is None else tf.nn.bias_add(y, tf.cast(bias, y.dtype))


def merge_units(whole: Block) -> Block:
    """Replace each BatchNorm, together with the neighbouring layers that it can absorb, by a `Unit`."""
    maker = {ref: node for node in whole.nodes for ref in node.outputs}
    users = defaultdict(list)
    for node in whole.nodes:
        for ref in node.inputs:
            users[ref].append(node)

    def private_maker(ref: TensorRef, *kinds: type) -> Node | None:
        """The node that makes `ref`, if it is of one of these kinds and nothing else needs its result."""
        found = maker.get(ref)
        return found if found and type(found.operation) in kinds and len(users[ref]) == 1 else None

    replaced: dict[int, Node | None] = {}
    for node in filter(_is_batch_norm, whole.nodes):
        unit, inputs, outputs, taken = Unit(node.operation), node.inputs, node.outputs, []
        before = private_maker(inputs[0], layers.Conv2D, layers.DepthwiseConv2D)
        if before and _is_plain(before.operation):
            unit.convolution, inputs, taken = before.operation, before.inputs, [before]
            padding = private_maker(inputs[0], layers.ZeroPadding2D)
            if padding and _makes_same(padding, unit.convolution):
                unit.same, inputs, taken = True, padding.inputs, [*taken, padding]
            gating = private_maker(inputs[0], layers.Multiply)
            if gating and _gate_fits_in_kernel(gating, unit.convolution):
                inputs, taken = gating.inputs, [*taken, gating]
        after = users[outputs[0]]
        if len(after) == 1 and _is_swish(after[0].operation):
            unit.swish, outputs, taken = True, after[0].outputs, [*taken, after[0]]
            pools = [one for one in users[outputs[0]] if type(one.operation) is layers.GlobalAveragePooling2D]
            if pools:
                unit.pooling, outputs = pools[0].operation, [*outputs, *pools[0].outputs]
                taken.append(pools[0])
        replaced |= dict.fromkeys(map(id, taken)) | {id(node): Node(unit, (tuple(inputs), {}), outputs)}
    return whole._replace(nodes=[new for node in whole.nodes if (new := replaced.get(id(node), node))])


def _is_batch_norm(node: Node) -> bool:
    layer = node.operation
    return (
        type(layer) is layers.BatchNormalization
        and len(node.outputs[0].shape) == 3
        and layer.compute_dtype == "float32"
        and layer.axis in (-1, 3)
        and not (layer.synchronized or getattr(layer, "renorm", False))
    )


def _is_plain(layer: Any) -> bool:
    return (
        layer.activation is keras.activations.linear
        and layer.dilation_rate == (1, 1)
        and layer.strides[0] == layer.strides[1]
        and getattr(layer, "groups", 1) == 1
    )


def _is_pointwise(layer: Any) -> bool:
    return isinstance(layer, layers.Conv2D) and layer.kernel_size == layer.strides == (1, 1)


def _is_swish(layer: Any) -> bool:
    return type(layer) is layers.Activation and layer.activation is keras.activations.silu


def _same_pads(layer: Any, shape: tuple[int, ...]) -> list[list[int]]:
    sides = zip(shape, layer.kernel_size, layer.strides, strict=False)
    totals = [max(width - (side % stride or stride), 0) for side, width, stride in sides]
    return [[total // 2, total - total // 2] for total in totals]


def _makes_same(padding: Node, layer: Any) -> bool:
    pads = list(map(list, padding.operation.padding))
    return layer.padding == "valid" and pads == _same_pads(layer, padding.inputs[0].shape)


def _gate_fits_in_kernel(gating: Node, layer: Any) -> bool:
    """Whether this is squeeze and excitation, before a 1×1 kernel that is smaller than one image's map."""
    shapes = [ref.shape for ref in gating.inputs]
    height, width, channels = gating.outputs[0].shape
    gated = shapes == [(height, width, channels), (1, 1, channels)]
    return gated and _is_pointwise(layer) and layer.filters < height * width
