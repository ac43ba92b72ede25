"""Loading batches ahead of the step, each worker only its own replicas' share."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import tensorflow as tf
from joblib import cpu_count

from ciffnet.data.batches import Batch
from ciffnet.data.sources import Source

Shard = dict[str, tf.Tensor]


def shard(batch: Batch, replica: int, replicas: int) -> Batch:
    """An even slice of the primaries and of the pool. Replicas exchange the pool's vectors in the step."""
    sliced = {}
    for name, values in batch.items():
        each = -(-len(values) // replicas)
        padded = np.resize(values, (each * replicas, *values.shape[1:]))
        if name == "real":
            padded[len(values) :] = 0
        sliced[name] = padded if name == "context_label" else padded[replica * each : (replica + 1) * each]
    return sliced


def feed(
    batches: Iterable[Batch], source: Source, roles: Sequence[str], local: Sequence[int], replicas: int
) -> Iterator[list[Shard]]:
    """Yield one shard for each `local` replica, in which the rows of each of `roles` have become inputs."""

    def load(batch: Batch) -> list[Shard]:
        loaded = []
        for part in (shard(batch, replica, replicas) for replica in local):
            inputs = {role: source.take(part[role], part[f"{role}_view"]) for role in roles}
            rest = {
                k: tf.constant(v)
                for k, v in part.items()
                if k.removesuffix("_view") not in ("primary", "context", "partner")
            }
            loaded.append(inputs | rest)
        return loaded

    threads = min(max(cpu_count() // 2, 2), 8)
    pool = ThreadPoolExecutor(threads)
    ahead: deque[Future[list[Shard]]] = deque()
    try:
        for batch in batches:
            ahead.append(pool.submit(load, batch))
            if len(ahead) > threads + 1:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
