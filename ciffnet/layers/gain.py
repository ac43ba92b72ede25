from keras import ops

from ciffnet.layers.base import Module, Shape, Tensor, serialisable


@serialisable
class Gain(Module):
    """Multiply by one learnt number that starts at 0, so that a new branch has no effect at first.

    Shapes:
        Any, unchanged.

    Example:
        `outputs = inputs + Gain()(branch(inputs))` equals `inputs` until the gain has been trained.
    """

    def build(self, input_shape: Shape) -> None:
        self.gain = self.add_weight((), "zeros", name="gain")

    def call(self, inputs: Tensor) -> Tensor:
        return ops.multiply(self.gain, inputs)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape
