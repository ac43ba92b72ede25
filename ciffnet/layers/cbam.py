import keras
from keras import ops

from ciffnet.layers.base import Shape, Tensor, peak, serialisable
from ciffnet.layers.se import SE


@serialisable
class CBAM(SE):
    """Convolutional block attention (Woo et al., 2018), a comparator of Table II.

    It applies SE's channel gate, computed from the map's mean and maximum. Then it gates each position by a
    7×7 convolution of the mean and maximum over channels.

    Args:
        reduction: How many times narrower the channel gate's hidden layer is than the map has channels.

    Shapes:
        `(batch, height, width, channels)`, unchanged.

    Example:
        `CBAM()(ops.ones((2, 8, 8, 32)))`
    """

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        self.spatial = keras.layers.Conv2D(1, 7, padding="same", dtype=self.dtype_policy, name="spatial")
        self.spatial.build((*input_shape[:-1], 2))

    def call(self, inputs: Tensor) -> Tensor:
        from_mean = self._channel_logits(ops.mean(inputs, axis=(1, 2)))
        from_maximum = self._channel_logits(peak(inputs, (1, 2))[:, 0, 0])
        gated = inputs * ops.sigmoid(from_mean + from_maximum)[:, None, None]
        summary = ops.concatenate([ops.mean(gated, axis=3, keepdims=True), peak(gated, [3])], axis=3)
        return gated * ops.sigmoid(self.spatial(summary))
