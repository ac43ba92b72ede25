import numpy as np
from keras import ops

from ciffnet.layers.base import Module, Shape, Tensor, serialisable


@serialisable
class Contrast(Module):
    """How far each of a lesion's features lies from its siblings' mean. It is not in the paper.

    A BFU has to learn to subtract, which a few hundred melanomas do not teach it for hundreds of features.
    The mean of few siblings is noisy, so distances are scaled by `sqrt(siblings / (siblings + 1))`.

    Shapes:
        `primary` `(batch, width)`, `context` `(batch, slots, width)` and boolean `present` `(batch, slots)`
        give each feature's distance minus the training set's mean distance, `(batch, width)`, and the
        standardised mean of these, `(batch, 1)`.

    Masking:
        Slots that are not `present` are left out of the mean. With none present, both outputs are 0.

    Example:
        `each, overall = Contrast()(ops.ones((2, 8)), ops.ones((2, 10, 8)), ops.ones((2, 10), "bool"))`
    """

    def build(self, primary_shape: Shape) -> None:
        self.usual = self.add_weight((), "zeros", trainable=False, name="usual")
        self.deviation = self.add_weight((), "ones", trainable=False, name="deviation")

    def adapt(self, features: np.ndarray, patient: np.ndarray) -> None:
        """Take the usual distance, and how it varies, from `features` of shape `(samples, width)`."""
        order = np.argsort(patient, kind="stable")
        starts = np.flatnonzero(np.diff(patient[order])) + 1
        distances = []
        for rows in np.split(order, starts):
            if len(rows) > 1:
                own = features[rows]
                # This mean includes the lesion itself. The factor makes the result equal that of `call`.
                factor = np.sqrt(len(own) / (len(own) - 1))
                distances.append(np.abs(own - own.mean(axis=0)).mean(axis=1) * factor)
        if distances:
            self.usual.assign(np.concatenate(distances).mean())
            self.deviation.assign(max(np.concatenate(distances).std(), 1e-3))

    def call(self, primary: Tensor, context: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        present = ops.cast(present, self.compute_dtype)
        count = ops.sum(present, axis=1, keepdims=True)
        mean = ops.einsum("bs,bsw->bw", present, context) / ops.maximum(count, 1)
        distances = ops.abs(primary - mean) * ops.sqrt(count / (count + 1))
        has_siblings = ops.minimum(count, 1)
        each = ops.subtract(distances, self.usual) * has_siblings
        return each, ops.divide(ops.mean(each, axis=1, keepdims=True), self.deviation)

    def compute_output_shape(self, primary_shape: Shape) -> tuple[Shape, Shape]:
        return primary_shape, (primary_shape[0], 1)
