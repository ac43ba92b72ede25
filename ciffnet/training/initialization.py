"""Starting weights that come from the training set: statistics for standardising, and the probe."""

from typing import TYPE_CHECKING

import numpy as np
from keras import ops

from ciffnet.config import Config
from ciffnet.data.cache import view_count
from ciffnet.data.sampling import class_weights
from ciffnet.data.splits import with_unlabelled_siblings
from ciffnet.training.probe import PARTS, Probe, adapt_probe, fit_probe
from tfrecords_tools.folds import balanced_split

if TYPE_CHECKING:
    from ciffnet.training.trainer import Trainer

_MOST_VALUES = 80_000_000  # The probe is fitted to as many cached views as stay under this.


def initialize_classifier(trainer: "Trainer") -> None:
    """Start phase 1's classifier at the prevalence or, with `probe`, as a logistic regression."""
    config, network, rows = trainer.config, trainer.network, trainer.sampler.rows
    layers, metadata, features = network.layers, network.metadata, network.feature_size
    standardise, logit = map(layers["classifier"].get_layer, ("standardise", "logit"))
    if trainer.is_inherited:
        if config.probe:
            _fit_probe(trainer, _training_vectors(trainer, rows), towards=logit.kernel.numpy()[:, 0])
        return
    start_at_prevalence(trainer)
    if "columns" in layers:  # The rows that only later phases train on count too.
        layers["columns"].adapt(trainer.data.metadata[np.union1d(rows, trainer.split.train)])
    if not (config.freeze_backbone or config.probe or config.depths):
        return  # The vectors will move far in training, so their statistics cannot be fixed now.
    if network.spec.takes_features:
        layers["standardise_inputs"].adapt(trainer.source.take(rows, np.zeros_like(rows)), floor=0)
    vectors = _training_vectors(trainer, rows)
    standardise.adapt(vectors[0], _deviation_floor(config))
    if metadata.width:  # Under one penalty, a few inputs would count for little beside thousands of features.
        emphasis = max(features / metadata.width, 1) ** 0.25
        deviation = standardise.deviation.numpy()
        deviation[features:] = 0.5 / emphasis
        deviation[len(deviation) - metadata.numbers :] = 1 / emphasis
        standardise.deviation.assign(deviation)
    if config.probe:
        _fit_probe(trainer, vectors)


def start_at_prevalence(trainer: "Trainer") -> None:
    """Set the classifier's bias to the log-odds of the prevalence, after any class balancing."""
    config, sampler = trainer.config, trainer.sampler
    is_balanced = config.imbalance in ("weights", "oversample")
    prevalence = config.positive_share if is_balanced else sampler.labels[sampler.rows].mean()
    if not trainer.is_inherited:
        trainer.network.layers["classifier"].get_layer("logit").bias.assign(
            [np.log(prevalence / (1 - prevalence))]
        )


def initialize_fusion(trainer: "Trainer") -> None:
    """Give phase 2's layers the statistics of the cached features."""
    if trainer.is_inherited:
        return
    layers, rows = trainer.network.layers, trainer.sampler.loaded_rows
    [vectors] = _training_vectors(trainer, rows)
    standardise = layers["standardise"]
    standardise.adapt(vectors, _deviation_floor(trainer.config))
    if width := trainer.network.metadata.columns_width:  # Scaled up, a rare class would drown the numbers.
        deviation = standardise.deviation.numpy()
        deviation[-width:] = 1
        standardise.deviation.assign(deviation)
    if "contrast" in layers:
        layers["contrast"].adapt(np.asarray(standardise(vectors)), _groups(trainer)[rows])


def _fit_probe(trainer: "Trainer", vectors: np.ndarray, towards: np.ndarray | None = None) -> None:
    sampler, classifier = trainer.sampler, trainer.network.layers["classifier"]
    standardise, labels = classifier.get_layer("standardise"), sampler.labels[sampler.rows]
    vectors -= standardise.mean.numpy()
    vectors /= standardise.deviation.numpy()
    weights = np.take(class_weights(labels, trainer.config), labels)
    if "loss_weight" in sampler.per_row:
        weights = weights * sampler.per_row["loss_weight"][sampler.rows]
    # The records' own patients and those of `--extra` are each split evenly.
    is_own = sampler.rows < len(trainer.data.sets[0])
    part, groups = np.empty(len(labels), int), _groups(trainer)[sampler.rows]
    for rows in filter(np.any, (is_own, ~is_own)):
        part[rows] = balanced_split(groups[rows], labels[rows], PARTS, 0)
    problem = vectors, labels, weights, part
    probe = fit_probe(*problem) if towards is None else adapt_probe(*problem, towards)
    classifier.get_layer("logit").set_weights([probe.kernel[:, None], np.array([probe.bias])])
    if trainer.config.is_cross_fitted:
        own = sampler.rows[is_own]
        trainer.cross_fitted = _cross_fitted(trainer, probe, own, part[is_own], vectors[0][is_own])


def _cross_fitted(
    trainer: "Trainer", probe: Probe, rows: np.ndarray, part: np.ndarray, vectors: np.ndarray
) -> dict[str, np.ndarray]:
    """How each row's logit changes if the probe leaves its patient out.

    Unlabelled siblings follow the rows. They resemble them, so their logits would give the labels away too.
    """
    whole = with_unlabelled_siblings(rows, trainer.data.table)
    if len(siblings := whole[len(rows) :]):
        groups = _groups(trainer)
        part_of_group = np.zeros(groups.max() + 1, int)
        part_of_group[groups[rows]] = part
        standardise = trainer.network.layers["classifier"].get_layer("standardise")
        theirs = (
            _training_vectors(trainer, siblings)[0] - standardise.mean.numpy()
        ) / standardise.deviation.numpy()
        part, vectors = part_of_group[groups[whole]], np.concatenate([vectors, theirs])
    return {"rows": whole, "part": part, "offset": probe.offsets(vectors, part).astype(np.float32)}


def _training_vectors(trainer: "Trainer", rows: np.ndarray) -> np.ndarray:
    """Return the head's inputs as (views, rows, vector size), with metadata dropped as in training."""
    config, network, data = trainer.config, trainer.network, trainer.data
    metadata, features, views = network.metadata, network.feature_size, 1
    if data.caches_maps and config.probe and not trainer.sampler.cached_features:
        # The maps are cached, so each further view costs only its pooling.
        views = min(view_count(config), max(_MOST_VALUES // (len(rows) * features), 1))
    found, rng = np.empty((views, len(rows), features + metadata.width), np.float32), np.random.default_rng(0)
    for view, vectors in enumerate(found):
        if trainer.sampler.cached_features:  # The last view is an augmented one, as most in training are.
            vectors[:, :features] = trainer.source.take(rows, np.full(len(rows), -1))
        else:
            vectors[:, :features] = data.predictor.features(
                network, trainer.source, rows, "Standardising", view
            )[:, 0]
        if metadata.width:
            known = metadata.draw_known(len(rows), config.metadata_dropout, rng)
            vectors[:, features:] = metadata.only(known, data.metadata[rows])
        if "columns" in network.layers:
            vectors[:] = ops.convert_to_numpy(network.layers["columns"](vectors))
    return found


def _groups(trainer: "Trainer") -> np.ndarray:
    return np.asarray(trainer.data.table["group"].to_numpy())


def _deviation_floor(config: Config) -> float:
    """Depths differ in scale, so a small deviation there need not mean a dead channel."""
    return 0.01 if config.depths else 0.05
