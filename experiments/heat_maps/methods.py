"""Ways to draw a heat map, on images in memory. Import this once the engine has started."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from keras import ops

from ciffnet.inference.heat_maps import SIDE, Depth, Evidence, centred_shares, logits_alone, summed
from ciffnet.inference.passes import Passes
from ciffnet.layers.base import Tensor
from ciffnet.models.network import Network
from experiments.heat_maps.measures import REACH, blurred, deleted, gaussian_weights, resized
from tfrecords_tools._support.errors import InputError

_AT_ONCE = 8
_STEPS = 6  # of integrated gradients
_CELLS = 4  # along each side, for occlusion
_SMOOTHING = 0.06  # a standard deviation, as a share of the side


# Each gives every channel's part at every place. All but the first count features from a blank image's,
# or with `-from-blur` after its name, from those of the image blurred.
_FROM_DEPTHS: dict[str, Callable[[Depth], Tensor]] = {
    "grad-cam": lambda depth: ops.mean(depth.gradient, (1, 2), keepdims=True) * depth.maps,
    "hirescam": lambda depth: depth.gradient * (depth.maps - depth.blank),
    "centred": centred_shares,
    "layercam": lambda depth: ops.relu(depth.gradient) * (depth.maps - depth.blank),
    "elementwise": lambda depth: ops.relu(depth.gradient * (depth.maps - depth.blank)),
}

OURS = "centred"  # the method of the pages


def checked(names: Sequence[str]) -> Sequence[str]:
    known = [*_FROM_DEPTHS, *(f"{name}-from-blur" for name in _FROM_DEPTHS), "integrated", "occlusion"]
    if unknown := [name for name in names if name.removeprefix("smooth-") not in known]:
        raise InputError(f"No method is named {unknown[0]}. Choose from {', '.join(known)}, or smooth-NAME.")
    return names


def _each_method(depths: Sequence[Depth]) -> dict[str, Tensor]:
    return {name: summed([of(one) for one in depths]) for name, of in _FROM_DEPTHS.items()}


def _blur(images: Tensor) -> Tensor:
    weights = gaussian_weights(images.shape[1], REACH).astype(np.float32)
    return ops.einsum("bywc,xw->byxc", ops.einsum("yh,bhwc->bywc", weights, images), weights)


class Methods:
    """One network's logits and maps, under its present weights. Maps have a side of SIDE, and a sign."""

    def __init__(self, passes: Passes, network: Network, metadata: np.ndarray) -> None:
        self.passes, self.network, self.metadata = passes, network, metadata
        self.evidence = Evidence(passes.engine, network)

    def maps(self, names: Sequence[str], images: np.ndarray) -> dict[str, np.ndarray]:
        """A name with `smooth-` before it gives that method's map, blurred."""
        found: dict[str, np.ndarray] = {}
        plain = {name.removeprefix("smooth-") for name in names}
        if plain & set(_FROM_DEPTHS):
            found |= self._over(images, self._from_blank)
        if any(name.endswith("-from-blur") for name in plain):
            found |= {f"{name}-from-blur": one for name, one in self._over(images, self._from_blur).items()}
        if "integrated" in plain:
            found["integrated"] = self._integrated_gradients(images)
        if "occlusion" in plain:
            found["occlusion"] = self._occlusion(images)
        found |= {f"smooth-{name}": blurred(one, _SMOOTHING) for name, one in found.items()}
        return {name: found[name] for name in names}

    def logits(self, images: np.ndarray) -> np.ndarray:
        return self._over(images, self._logits)["logit"].ravel()

    def _logits(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        images = self.passes.engine.model_inputs(batch["primary"])
        return {"logit": logits_alone(self.network, images, batch["metadata"], self.passes.calls.predict)}

    def _from_blank(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return _each_method(self.evidence.depths(batch))

    def _from_blur(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return _each_method(self.evidence.depths(batch, _blur))

    def _gradient(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        engine = self.passes.engine
        images = engine.model_inputs(batch["primary"])
        return {
            "gradient": engine.gradient(lambda x: logits_alone(self.network, x, batch["metadata"]), images)
        }

    def _integrated_gradients(self, images: np.ndarray) -> np.ndarray:
        """Along the straight path from a blank image, by the midpoint rule."""
        blank = images.mean(axis=(1, 2), keepdims=True)
        path = (blank + (images - blank) * (step + 0.5) / _STEPS for step in range(_STEPS))
        gradients = [self._over(one.round().astype(np.uint8), self._gradient)["gradient"] for one in path]
        shares = (np.mean(gradients, axis=0) * (images - blank)).sum(axis=-1, dtype=np.float32)
        return np.array([resized(one, SIDE) for one in shares])

    def _occlusion(self, images: np.ndarray) -> np.ndarray:
        """The fall of the logit as each cell of a grid is deleted."""
        cells = (
            np.eye(_CELLS**2).reshape(-1, _CELLS, _CELLS).repeat(SIDE // _CELLS, 1).repeat(SIDE // _CELLS, 2)
        )
        without = [self.logits(deleted(images, np.array([cell] * len(images)))) for cell in cells]
        falls = (self.logits(images) - without).T.reshape(-1, _CELLS, _CELLS)
        return np.array([resized(one, SIDE) for one in falls])

    def _over(self, images: np.ndarray, function: Callable[..., Any]) -> dict[str, np.ndarray]:
        engine, results = self.passes.engine, []
        compiled = self.passes.of(function.__name__, self.network.parts, function)
        for part in np.resize(np.arange(len(images)), (-(-len(images) // _AT_ONCE), _AT_ONCE)):
            batch = engine.put({"primary": {"stored": images[part]}, "metadata": self.metadata[part]}, {})
            results.append(engine.fetch(compiled(batch)))
        return {name: np.concatenate([one[name] for one in results])[: len(images)] for name in results[0]}
