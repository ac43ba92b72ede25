"""Rows of a source through passes on all replicas, each row once, in batches of one shape."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ciffnet.backend.base import Engine, Pass
from ciffnet.data.loader import Placed, load_ahead
from ciffnet.data.sources import Source
from ciffnet.inference.passes import Passes
from ciffnet.models.network import Network
from tfrecords_tools._support.terminal import progress


class Reader(NamedTuple):
    engine: Engine
    source: Source
    batch_size: int

    def results(
        self, rows: np.ndarray, views: np.ndarray, label: str, work: Callable[[Placed], list[Placed]]
    ) -> Iterator[list[np.ndarray]]:
        """For each batch, the real rows of each result that `work` gives for the loaded batch."""
        size, starts = self.batch_size, range(0, len(rows), self.batch_size)
        batches = (
            {
                "primary": np.resize(rows[s : s + size], size),
                "primary_view": np.resize(views[s : s + size], size),
            }
            for s in starts
        )
        most_pending = self.engine.batches_between_waits
        pending: deque[tuple[int, list[Placed]]] = deque()
        with progress(label, len(rows)) as advance:
            for start, batch in zip(
                starts, load_ahead(batches, self.source, ["primary"], self.engine), strict=True
            ):
                pending.append((min(size, len(rows) - start), work(batch)))
                is_last = start == starts[-1]
                if is_last or len(pending) >= most_pending:
                    # The later half stays in the devices' queue, which keeps them busy meanwhile.
                    while len(pending) > (0 if is_last else most_pending // 2):
                        real, results = pending.popleft()
                        yield [self.engine.fetch(result)[:real] for result in results]
                        advance(real)

    def stream(self, one: Pass, rows: np.ndarray, views: np.ndarray, label: str) -> Iterator[np.ndarray]:
        """The results of one pass that takes the model's inputs."""
        for [found] in self.results(rows, views, label, lambda batch: [one(self.engine.inputs(batch))]):
            yield found


class Encoder:
    """A network's vectors for rows of a source, as (rows, roles, features), with its weights at the time."""

    def __init__(self, passes: Passes, network: Network, source: Source) -> None:
        self.passes, self.network = passes, network
        self.reader = Reader(passes.engine, source, network.config.batch_size)

    def stream(self, rows: np.ndarray, views: np.ndarray, label: str) -> Iterator[np.ndarray]:
        extractors = [self.passes.extractor(self.network, role) for role in self.network.extractors]

        def encode(batch: Placed) -> list[Placed]:
            inputs = self.passes.engine.inputs(batch)
            return [extractor(inputs) for extractor in extractors]

        return (np.stack(by_role, axis=1) for by_role in self.reader.results(rows, views, label, encode))

    def __call__(self, rows: np.ndarray, label: str = "Scoring", view: int = 0) -> np.ndarray:
        return np.concatenate(list(self.stream(rows, np.full(len(rows), view), label)))
