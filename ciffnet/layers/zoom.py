from keras import ops

from ciffnet.layers.base import Module, Shape, Tensor, serialisable

_MARGIN = 0.1


@serialisable
class Zoom(Module):
    """Enlarge to the whole frame the part of each image in which a class activation map stands out.

    A cell of the map stands out if its distance from the map's median is at least half of the largest such
    distance. The crop is the box around those cells, widened by a tenth. A flat map leaves the image whole.

    Shapes:
        `images` `(batch, size, size, channels)` and `activation` `(batch, side, side)` give images of the
        same shape.

    Example:
        `Zoom()(ops.ones((2, 64, 64, 3)), ops.ones((2, 8, 8)))` has shape `(2, 64, 64, 3)`.
    """

    def call(self, images: Tensor, activation: Tensor) -> Tensor:
        side = activation.shape[1]
        size = images.shape[1]
        ordered = ops.sort(ops.reshape(activation, (-1, side * side)), axis=1)
        median = (ordered[:, side * side // 2] + ordered[:, (side * side - 1) // 2]) / 2
        distance = ops.abs(activation - median[:, None, None])
        inside = distance >= ops.max(distance, axis=(1, 2), keepdims=True) / 2
        rows = self._sampling(ops.any(inside, axis=2), size)
        columns = self._sampling(ops.any(inside, axis=1), size)
        return ops.einsum("bywc,bxw->byxc", ops.einsum("byh,bhwc->bywc", rows, images), columns)

    def _sampling(self, inside: Tensor, size: int) -> Tensor:
        """Return the bilinear weight of each input pixel in each output pixel, along one axis."""
        side = inside.shape[1]
        cells = ops.arange(side, dtype=self.compute_dtype)
        pixels = ops.arange(size, dtype=self.compute_dtype)
        # These are the box's edges, as shares of the image's side.
        low = ops.min(ops.where(inside, cells, side), axis=1, keepdims=True) / side
        high = ops.max(ops.where(inside, cells + 1, 0), axis=1, keepdims=True) / side
        margin = _MARGIN / 2 * (high - low)
        low, high = ops.maximum(low - margin, 0), ops.minimum(high + margin, 1)
        places = ops.clip(low * size + (pixels + 0.5) * (high - low) - 0.5, 0, size - 1)
        return ops.relu(1 - ops.abs(places[..., None] - pixels))

    def compute_output_shape(self, images_shape: Shape) -> Shape:
        return images_shape
