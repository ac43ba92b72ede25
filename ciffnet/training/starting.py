"""What a stage may set its first weights from."""

import numpy as np

from ciffnet.data.batches import class_weights
from ciffnet.data.cache import view_count
from ciffnet.models.stage import TrainingSet
from ciffnet.training.setup import Ready, Setup

_MOST_VALUES = 80_000_000  # A stage starts from as many cached views as stay under this.


def training_set(setup: Setup, ready: Ready) -> TrainingSet:
    task, config = ready.task, setup.config
    rows = task.sampler.rows
    labels = task.sampler.labels[rows]
    weights = np.take(class_weights(labels, config), labels)
    if "weight" in task.per_row:
        weights = weights * task.per_row["weight"][rows]
    balanced = config.imbalance in ("weights", "oversample")
    return TrainingSet(
        inputs=lambda: task.source.take(rows, np.zeros_like(rows)),
        vectors=lambda: _vectors(setup, ready),
        labels=labels,
        weights=weights,
        groups=setup.table["group"].to_numpy()[rows],
        positive_share=config.positive_share if balanced else labels.mean(),
        positive=setup.sets[0].manifest.positive,
        metadata=lambda: task.metadata[np.union1d(rows, ready.split.train)],
    )


def _vectors(setup: Setup, ready: Ready) -> np.ndarray:
    """Of shape (views, rows, vector size), with metadata as unknown as it is in training."""
    task, config = ready.task, setup.config
    network, rows = task.network, task.sampler.rows
    views = 1
    if ready.vectors is None and setup.caches_maps and config.probe:  # More views then cost only the neck.
        views = min(view_count(config), max(_MOST_VALUES // (len(rows) * network.features), 1))
    found = np.empty((views, len(rows), network.vector_size), np.float32)
    rng = np.random.default_rng(0)
    for view, vectors in enumerate(found):
        if ready.vectors is None:
            vectors[:, : network.features] = ready.validator.encoder(rows, "Standardising", view)[:, 0]
        else:  # The last view is an augmented one, as most in training are. The last row is the black image.
            vectors[:, : network.features] = ready.vectors[-1, :-1]
        if network.metadata.width:
            known = network.metadata.draw_known(len(rows), config.metadata_dropout, rng)
            vectors[:, network.features :] = network.metadata.only(known, task.metadata[rows])
    return found
