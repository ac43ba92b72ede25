"""The one loader: threads load batches ahead of the step, and put them on the devices."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np

from ciffnet.data.batches import Batch
from ciffnet.data.sources import Source

Placed = Any  # arrays on the devices, in a form that only their engine reads
_ROLES = ("primary", "context", "partner")
_WHOLE = ("context_label",)  # Replicas exchange the pool's vectors in the step, so each needs all its labels.


class Devices(Protocol):
    """What the loader needs of an engine."""

    replicas: int
    local: range
    loader_threads: int

    def put(self, split: Mapping[str, Any], whole: Mapping[str, np.ndarray]) -> Placed: ...


def own_share(batch: Batch, local: range, replicas: int) -> Batch:
    """The rows of this worker's `local` replicas. Padding with repeats of real rows evens them out."""
    share = {}
    for name, values in batch.items():
        each = -(-len(values) // replicas)
        padded = values
        if each * replicas > len(values):
            padded = np.resize(values, (each * replicas, *values.shape[1:]))
            if name == "real":
                padded[len(values) :] = 0
        share[name] = padded if name in _WHOLE else padded[local.start * each : local.stop * each]
    return share


def load_ahead(
    batches: Iterable[Batch], source: Source, roles: Sequence[str], devices: Devices
) -> Iterator[Placed]:
    """Yield each batch on the devices, with what `source` loaded in the place of the rows of each role."""

    def load(batch: Batch) -> Placed:
        share = own_share(batch, devices.local, devices.replicas)
        whole = {name: share.pop(name) for name in _WHOLE if name in share}
        split: dict[str, Any] = {k: v for k, v in share.items() if k.removesuffix("_view") not in _ROLES}
        split |= {role: source.load(share[role], share[f"{role}_view"]) for role in roles}
        return devices.put(split, whole)

    pool = ThreadPoolExecutor(devices.loader_threads)
    ahead: deque[Future[Placed]] = deque()
    try:
        for batch in batches:
            ahead.append(pool.submit(load, batch))
            if len(ahead) > devices.loader_threads + 1:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
