"""A stage's loss on one batch, in `keras.ops`. Each engine compiles it into its own step."""

from collections.abc import Callable
from dataclasses import dataclass

import keras
from keras import ops

from ciffnet.backend.base import Engine
from ciffnet.backend.step import Tensors
from ciffnet.layers.base import Tensor
from ciffnet.models.network import Network

_MIXED_TARGETS = ("label", "weight", "diagnosis")


@dataclass
class Objective:
    """All that differs between folds comes with the batch, so that one compiled step serves them all.

    Attributes:
        roles: Those of the batch's roles that are loaded.
        through: The call for backbones.
    """

    engine: Engine
    network: Network
    roles: tuple[str, ...]
    through: Callable[[keras.Model, Tensor], Tensor]

    @property
    def uses_pool(self) -> bool:
        return "context" in self.roles and not self.network.stage.forward

    def encode(self, batch: Tensors) -> Tensors:
        """Each role's vectors or, for a stage with a `forward` of its own, its inputs and outputs."""
        inputs = {role: self._inputs(batch, role) for role in self.roles}
        if forward := self.network.stage.forward:
            return {"inputs": inputs, "outputs": forward(self.network, batch | inputs, self.through)}
        return {role: self._vectors(batch, role, own) for role, own in inputs.items()}

    def loss(self, batch: Tensors, encoded: Tensors) -> Tensor:
        """`real` holds each primary's share of the update.

        So the sums add up to the mean over all real primaries, however unevenly these are spread over
        replicas and accumulated batches.
        """
        if self.network.stage.forward:
            batch, outputs = batch | encoded["inputs"], encoded["outputs"]
        else:
            pool = encoded.get("context")
            primary = encoded["primary"] if "primary" in encoded else ops.take(pool, batch["slot"], axis=0)
            outputs = self.network.classify(primary, pool, batch.get("index"), training=True)
        each = self._each_loss(batch, outputs)
        if "mix" in batch:
            partners = {name: _one_before(batch[name]) for name in _MIXED_TARGETS if name in batch}
            each = batch["mix"] * each + (1 - batch["mix"]) * self._each_loss(batch | partners, outputs)
        return ops.sum(each * batch["real"])

    def _inputs(self, batch: Tensors, role: str) -> Tensor:
        if "place" in batch[role]:
            return ops.take(batch["resident"], batch[role]["place"], axis=0)
        return self.engine.model_inputs(batch[role])

    def _vectors(self, batch: Tensors, role: str, inputs: Tensor) -> Tensor:
        vectors = _mixed(batch, inputs)
        if not self.network.stage.sampler.cached_features:
            vectors = self.network.encode(vectors, role, True, self.through)
        if f"{role}_metadata" in batch:
            vectors = ops.concatenate([vectors, _mixed(batch, batch[f"{role}_metadata"])], axis=-1)
        return vectors

    def _each_loss(self, batch: Tensors, outputs: Tensors) -> Tensor:
        class_weights = batch["class_weights"][0], batch["class_weights"][1]
        each = self.network.stage.loss(self.network.config, batch, outputs, class_weights)
        return each * batch["weight"] if "weight" in batch else each


def _one_before(values: Tensor) -> Tensor:
    return ops.roll(values, 1, axis=0)


def _mixed(batch: Tensors, values: Tensor) -> Tensor:
    """In mixup, each row is blended with the one before it."""
    if "mix" not in batch:
        return values
    own = ops.reshape(batch["mix"], [-1] + [1] * (len(values.shape) - 1))
    return own * values + (1 - own) * _one_before(values)
