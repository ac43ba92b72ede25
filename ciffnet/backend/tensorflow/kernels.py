"""The arithmetic of a convolution with its BatchNorm and swish, and of Adam, in few passes over memory.

On a CPU an EfficientNet's step waits for memory and not for arithmetic, so each pass counts.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

Pair = tuple[tf.Tensor, tf.Tensor]


def read(variable: keras.Variable | None, default: float = 0.0) -> tf.Tensor:
    return tf.convert_to_tensor(default if variable is None else variable.value)


def affine(norm: keras.layers.BatchNormalization, mean: tf.Tensor, variance: tf.Tensor) -> Pair:
    """Return the scale and offset that BatchNorm applies with these statistics."""
    scale = read(norm.gamma if norm.scale else None, 1.0) * tf.math.rsqrt(variance + norm.epsilon)
    return scale, read(norm.beta if norm.center else None) - mean * scale


def move_statistics(norm: keras.layers.BatchNormalization, mean: tf.Tensor, variance: tf.Tensor) -> None:
    for moving, now in (norm.moving_mean, mean), (norm.moving_variance, variance):
        moving.assign(read(moving) * norm.momentum + now * (1 - norm.momentum))


def batch_norm(norm: keras.layers.BatchNormalization, x: tf.Tensor) -> tuple[tf.Tensor, Pair]:
    """BatchNorm in training as one fused op, and the scale and offset that it applied."""
    ones = tf.ones(x.shape[-1])
    y, mean, variance, *_ = tf.raw_ops.FusedBatchNormV3(
        x=x,
        scale=read(norm.gamma) if norm.scale else ones,
        offset=read(norm.beta) if norm.center else 0 * ones,
        mean=[],
        variance=[],
        epsilon=norm.epsilon,
    )
    count = tf.cast(tf.shape(x)[0] * x.shape[1] * x.shape[2], tf.float32)
    variance *= (count - 1) / count  # the op returns the unbiased variance, and Keras keeps the biased one
    move_statistics(norm, mean, variance)
    return y, affine(norm, mean, variance)


def centred_moments(x: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Pair]:
    """Return `x` minus its mean, and the mean and variance that a 1×1 convolution of `x` would have.

    They follow from the covariance of `x`. Where the convolution widens `x`, that is far less to read than
    its output, and BatchNorm can then be folded into the kernel in training too.
    """
    mean, matrix = tf.reduce_mean(x, (0, 1, 2)), kernel[0, 0]
    centred = x - mean
    rows = tf.reshape(centred, (-1, x.shape[-1]))
    covariance = tf.matmul(rows, rows, transpose_a=True) / tf.cast(tf.shape(rows)[0], x.dtype)
    variance = tf.maximum(tf.reduce_sum(matrix * (covariance @ matrix), 0), 0)
    return centred, ((mean[None] @ matrix)[0], variance)


def pointwise(x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor | None) -> tf.Tensor:
    """A 1×1 convolution whose gradients are matrix products, which are quicker than a convolution's."""

    @tf.custom_gradient
    def convolve(x: tf.Tensor, kernel: tf.Tensor, *bias: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
        def gradient(dy: tf.Tensor) -> list[tf.Tensor]:
            rows, dy_rows = (tf.reshape(one, (-1, one.shape[-1])) for one in (x, dy))
            return [
                tf.reshape(tf.matmul(dy_rows, kernel[0, 0], transpose_b=True), (-1, *x.shape[1:])),
                tf.matmul(rows, dy_rows, transpose_a=True)[None, None],
                *(tf.reduce_sum(mean_over_map(dy), (0, 1, 2)) * (x.shape[1] * x.shape[2]) for _ in bias),
            ]

        y = tf.nn.conv2d(x, kernel, 1, "VALID")
        return tf.nn.bias_add(y, *bias) if bias else y, gradient

    return convolve(x, kernel) if bias is None else convolve(x, kernel, bias)


def gated_pointwise(x: tf.Tensor, kernel: tf.Tensor, gate: tf.Tensor) -> tf.Tensor:
    """A 1×1 convolution of `x * gate`, in which the gate scales each image's kernel and not its map."""
    _, height, width, channels = x.shape
    y = tf.reshape(x, (-1, height * width, channels)) @ (tf.reshape(gate, (-1, channels, 1)) * kernel[0])
    return tf.reshape(y, (-1, height, width, kernel.shape[-1]))


def wide_depthwise(x: tf.Tensor, kernel: tf.Tensor, strides: list[int], pads: list[list[int]]) -> tf.Tensor:
    """A depthwise convolution whose `pads` are those of "same", for kernels wider than 3.

    oneDNN has no quick gradient for such a kernel. Spelling the padding out selects TensorFlow's own.
    """

    @tf.custom_gradient
    def convolve(x: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
        def gradient(dy: tf.Tensor) -> Pair:
            return (
                tf.nn.depthwise_conv2d_backprop_input(tf.shape(x), kernel, dy, strides, "SAME"),
                tf.nn.depthwise_conv2d_backprop_filter(x, kernel.shape, dy, strides, pads),
            )

        return tf.nn.depthwise_conv2d(x, kernel, strides, "SAME"), gradient

    return convolve(x, kernel)


def mean_over_map(x: tf.Tensor) -> tf.Tensor:
    return tf.nn.avg_pool2d(x, x.shape[1:3], 1, "VALID")


def swish(z: tf.Tensor, x: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor) -> Pair:
    """swish(z) and its mean over the map, for z = x · scale + offset.

    The gradient is one compiled pass. It finds z again from `x`, which BatchNorm keeps anyway.
    """

    @tf.custom_gradient
    def activate(z: tf.Tensor) -> tuple[Pair, Callable[..., Any]]:
        y = z * tf.sigmoid(z)
        return (y, mean_over_map(y)), lambda dy, dmean: _swish_gradient(dy, dmean, x, scale, offset)

    return activate(z)


@tf.function(jit_compile=True, autograph=False)
def _swish_gradient(
    dy: tf.Tensor, dmean: tf.Tensor, x: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor
) -> tf.Tensor:
    z = x * scale + offset
    sigmoid = tf.sigmoid(z)
    return (dy + dmean / (x.shape[1] * x.shape[2])) * sigmoid * (1 + z * (1 - sigmoid))


def adam(
    weight: keras.Variable,
    momentum: keras.Variable,
    velocity: keras.Variable,
    gradient: tf.Tensor,
    step_size: tf.Tensor,
    betas: Pair,
    epsilon: float,
) -> None:
    """Adam as one kernel, which without XLA takes half the time and is much quicker to trace."""
    tf.raw_ops.ResourceApplyAdam(
        var=weight.value.handle,
        m=momentum.value.handle,
        v=velocity.value.handle,
        beta1_power=0.0,  # `step_size` has the correction for bias already.
        beta2_power=0.0,
        lr=step_size,
        beta1=betas[0],
        beta2=betas[1],
        epsilon=epsilon,
        grad=gradient,
    )
