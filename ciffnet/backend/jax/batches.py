"""Batches on one mesh. A placed value is a nest of arrays, each split over the devices or whole on all."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ciffnet.data.loader import Placed


class Layout:
    """The two ways in which an array lies on the devices. XLA works out all exchanges between them."""

    def __init__(self, devices: Sequence[Any]) -> None:
        mesh = Mesh(np.array(devices), ("batch",))
        self.split = NamedSharding(mesh, PartitionSpec("batch"))
        self.whole = NamedSharding(mesh, PartitionSpec())

    def put(self, split: Mapping[str, Any], whole: Mapping[str, np.ndarray]) -> Placed:
        return jax.device_put(dict(split), self.split) | jax.device_put(dict(whole), self.whole)
