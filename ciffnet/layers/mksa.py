import warnings
from collections.abc import Sequence
from typing import Any

from keras import ops

from ciffnet.layers.base import Module, Shape, Tensor, serialisable
from ciffnet.layers.sa import SA


class OneTokenWarning(UserWarning):
    """A branch's kernel covers the whole feature map."""


@serialisable
class MKSA(Module):
    """Multi-kernel self attention (section III-B, figure 3).

    The output is `mean(x) + alpha * dense([mean(SA_k(x)) for k in kernel_sizes])`. `alpha` is learnt from
    0, so a new layer is plain average pooling.

    Args:
        kernel_sizes: One SA branch for each.
        width: Width of each branch.

    Shapes:
        `(batch, height, width, channels)` to `(batch, channels)`.

    Example:
        `MKSA()(ops.ones((2, 8, 8, 32)))` has shape `(2, 32)`.
    """

    def __init__(self, kernel_sizes: Sequence[int] = (1, 2, 4), width: int = 64, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.require_positive(branches=len(kernel_sizes))
        self.kernel_sizes = tuple(kernel_sizes)
        self.width = width
        self.branches = [SA(k, width, dtype=self.dtype_policy, name=f"areas_{k}x{k}") for k in kernel_sizes]

    def build(self, input_shape: Shape) -> None:
        for branch in self.branches:
            branch.build(input_shape)
            if branch.compute_output_shape(input_shape)[1] == 1:
                warnings.warn(
                    f"MKSA's {branch.kernel_size}x{branch.kernel_size} branch has one token on a "
                    f"{input_shape[1]}x{input_shape[2]} feature map, so it attends to nothing. "
                    "Larger images give it more.",
                    OneTokenWarning,
                    stacklevel=1,
                )
        self.merge = self.dense("merge", len(self.branches) * self.width, input_shape[-1])
        self.alpha = self.add_weight(shape=(), initializer="zeros", name="alpha")

    def call(self, inputs: Tensor) -> Tensor:
        attended = ops.concatenate([ops.mean(branch(inputs), axis=1) for branch in self.branches], axis=-1)
        return ops.mean(inputs, axis=(1, 2)) + ops.multiply(self.alpha, self.merge(attended))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape[0], input_shape[-1]
