"""`api.dataset`: a fold's batches as a `tf.data.Dataset`, for a user's own `fit`."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import count
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ciffnet.config import Config
from ciffnet.data.augmentation import model_input
from ciffnet.data.loading import source_of
from ciffnet.data.metadata import Metadata
from ciffnet.data.sampling import Batch, Group, PatientGroups, Rng
from ciffnet.data.siblings import BLACK, EMPTY, values_of
from ciffnet.data.splits import all_rows, with_unlabelled_siblings
from tfrecords_tools.records import Records


class _SteadyGroups(PatientGroups):
    """Patient groups that fill the same number of batches in every epoch, as `fit` expects."""

    @cached_property
    def shape(self) -> tuple[int, int]:
        return self.config.batch_size, max(
            round(super().shape[1] / self.labelled_share), self.config.batch_size
        )

    def groups(self, rows: np.ndarray, rng: Rng) -> list[Group]:
        return sorted(super().groups(rows, rng), key=lambda group: (-len(group.rows), -group.primaries))


def make_dataset(records: Records, rows: np.ndarray, config: Config, training: bool) -> tf.data.Dataset:
    """Make a dataset of `(inputs, labels)` in which each of `rows` is a primary once in an epoch.

    Args:
        records: The records.
        rows: The labelled rows of some whole patients.
        config: The settings.
        training: Whether to shuffle, augment and draw siblings at random, anew in each epoch. Otherwise the
            rows keep their order, and get the siblings that `predict` would give them.

    Returns:
        The dataset. Each batch holds its own context images.
    """
    table, source, metadata = all_rows(records, []), source_of([records], config), Metadata(config)
    labels, values = table["target"].to_numpy(np.float32), metadata.of(records)
    sampler, epochs = _SteadyGroups(rows, table, config, uses_context=True, one_extractor=False), count()

    def draw(epoch: int) -> Sequence[Batch]:
        if training:
            drawn = sampler.draw_rows(np.random.default_rng([config.seed, epoch]))
            return [_without_padding(batch, config.has_context) for batch in drawn]
        limit = config.scoring_context if config.has_context else 0
        whole = with_unlabelled_siblings(rows, table)
        index = source.siblings(table, values, whole).index(limit)[: len(rows)]
        return _in_order(rows, np.where(index == EMPTY, EMPTY, whole[index]), config)

    def load(batch: Batch, rng: Rng) -> dict[str, Any]:
        pool, known = batch["context"], values_of(batch["context"], values)
        if training and metadata.width:
            known = metadata.only(metadata.draw_known(len(pool), config.metadata_dropout, rng), known)
        loaded = source.load(pool, batch["context_view"])
        return {"pool": loaded, "metadata": known, "label": values_of(pool, labels)} | {
            name: batch[name].astype(np.int32) for name in ("primary_in_pool", "index")
        }

    def finish(batch: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The primaries are in the pool, so each image is decoded and augmented once."""
        pool = {"": keras.ops.vectorized_map(model_input, batch["pool"])}
        if metadata.width:
            pool["_metadata"] = batch["metadata"]
        inputs = {
            f"primary{kind}": keras.ops.take(own, batch["primary_in_pool"], axis=0)
            for kind, own in pool.items()
        }
        targets = {"logit": keras.ops.take(batch["label"], batch["primary_in_pool"])}
        if config.has_context:
            inputs |= {f"context{kind}": own for kind, own in pool.items()} | {"index": batch["index"]}
            targets["context_logit"] = batch["label"]
        return inputs, targets

    def loaded_batches() -> Iterator[dict[str, Any]]:
        epoch = next(epochs)
        rng = np.random.default_rng([config.seed, epoch, 1])
        return (load(batch, rng) for batch in draw(epoch))

    first_epoch = draw(0)
    example = load(first_epoch[0], np.random.default_rng(0))
    if keras.config.backend() == "tensorflow":
        dataset = _from_generator(loaded_batches, example).map(finish, tf.data.AUTOTUNE)
    else:  # `keras.ops` then cannot run within TensorFlow's graph.

        def finished(batch: dict[str, Any]) -> Any:
            tensors = keras.tree.map_structure(keras.ops.convert_to_tensor, batch)
            return keras.tree.map_structure(np.asarray, finish(tensors))

        dataset = _from_generator(lambda: map(finished, loaded_batches()), finished(example))
    return dataset.apply(tf.data.experimental.assert_cardinality(len(first_epoch))).prefetch(2)


def _without_padding(batch: Batch, has_context: bool) -> Batch:
    scored = batch["sample_weight"] > 0
    in_pool, index = batch["primary_in_pool"][scored], batch["index"][scored]
    if has_context:
        return batch | {"primary_in_pool": in_pool, "index": index}
    pool = {name: batch[name][in_pool] for name in ("context", "context_view")}
    return pool | {"primary_in_pool": np.arange(len(in_pool)), "index": index}


def _in_order(rows: np.ndarray, siblings: np.ndarray, config: Config) -> list[Batch]:
    if config.missing_context == "black" and config.has_context:
        siblings = np.pad(siblings, [(0, 0), (0, config.context - siblings.shape[1])], constant_values=EMPTY)
        siblings[siblings == EMPTY] = BLACK
    batches = []
    for number in range(math.ceil(len(rows) / config.batch_size)):
        part = slice(number * config.batch_size, (number + 1) * config.batch_size)
        primaries, theirs = rows[part], siblings[part]
        pool = np.union1d(primaries, theirs[theirs != EMPTY])
        places = np.where(theirs == EMPTY, EMPTY, np.searchsorted(pool, theirs))
        in_pool = np.searchsorted(pool, primaries)
        batches.append(
            {
                "context": pool,
                "context_view": np.zeros_like(pool),
                "primary_in_pool": in_pool,
                "index": places,
            }
        )
    return batches


def _from_generator(generator: Callable[[], Iterator[Any]], example: Any) -> tf.data.Dataset:
    signature = tf.nest.map_structure(lambda one: tf.TensorSpec((None, *one.shape[1:]), one.dtype), example)
    return tf.data.Dataset.from_generator(generator, output_signature=signature)
