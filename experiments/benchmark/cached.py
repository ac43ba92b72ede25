"""Phase 2 on cached features: a plain compiled loop as the baseline, and our own loop without its cache."""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from ciffnet.models.builders import new_network
from ciffnet.models.losses import compound_loss
from ciffnet.models.network import Network
from experiments.benchmark import keras_baselines
from experiments.benchmark.ours import PHASE_2_EPOCHS, Ours
from experiments.benchmark.timing import Work


def random_siblings(patient: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Up to `count` other rows of each row's patient, and then -1. `patient` is sorted."""
    order, offsets = np.lexsort((rng.random(len(patient)), patient)), np.arange(1, count + 1)
    start, end = (np.searchsorted(patient, patient, side)[:, None] for side in ("left", "right"))
    places = start + (np.argsort(order)[:, None] - start + offsets) % (end - start)
    return np.where(offsets < end - start, order[places], -1)


def plain_epoch(network: Network, patient: np.ndarray, target: np.ndarray) -> Callable[[tf.Tensor], float]:
    """A function that trains the head for an epoch, in one graph call, on features (views, rows, width)."""
    config, rng, labels = network.config, np.random.default_rng(0), tf.constant(target, tf.float32)
    network.layers["classifier"].trainable = False
    variables, optimizer = network.head.trainable_variables, keras.optimizers.Adam(1e-4)
    optimizer.build(variables)
    slots = np.arange(config.batch_size * config.context, dtype=np.int32).reshape(config.batch_size, -1)

    @tf.function
    def run(features: tf.Tensor, primaries: tf.Tensor, siblings: tf.Tensor) -> tf.Tensor:
        def look_up(rows: tf.Tensor) -> tf.Tensor:
            views = tf.random.uniform(rows.shape, 0, config.views, rows.dtype)
            return tf.gather_nd(features, tf.stack([views, rows], axis=1))

        total = tf.constant(0.0)
        for n in tf.range(len(primaries)):
            rows, pool = primaries[n], tf.reshape(tf.maximum(siblings[n], 0), [-1])
            kept = (siblings[n] >= 0) & (tf.random.uniform(slots.shape) >= config.context_dropout)
            index = tf.where(kept, slots, -1)
            with tf.GradientTape() as tape:
                out = network.head(
                    {"primary": look_up(rows), "context": look_up(pool), "index": index}, training=True
                )
                scored = tf.gather(labels, rows), out["logit"], tf.gather(labels, pool), out["context_logit"]
                loss = tf.reduce_mean(compound_loss(*scored, index))
            optimizer.apply(tape.gradient(loss, [v.value for v in variables]), variables)
            total += loss
        return total / len(primaries)

    def epoch(features: tf.Tensor) -> float:
        shape = -(-len(patient) // config.batch_size), config.batch_size
        primaries = np.resize(rng.permutation(len(patient)), shape)
        return float(run(features, primaries, random_siblings(patient, config.context, rng)[primaries]))

    return epoch


def plain_phase(ours: Ours, network: Network) -> Work:
    """The job of `Ours.second_phase`: encode each view of some patients once, and train all the epochs."""
    table, config = ours.table[ours.table["patient"] <= ours.table["patient"][64]], network.config
    epoch = plain_epoch(network, table["patient"].to_numpy(), table["target"].to_numpy())
    encode = tf.function(lambda images: network.extractor("primary")(images, training=False), autograph=False)
    plain, augmented = (
        keras_baselines.images(ours.records, config, config.batch_size, views * len(table), warped)
        for views, warped in ((1, False), (config.views - 1, True))
    )
    data = plain.concatenate(augmented).prefetch(tf.data.AUTOTUNE)

    def work() -> float:
        features = tf.reshape(tf.concat([encode(batch) for batch in data], 0), (config.views, len(table), -1))
        for _ in range(PHASE_2_EPOCHS):
            epoch(features)
        return PHASE_2_EPOCHS * len(table)

    return work


def loops(ours: Ours, lesions: int) -> dict[str, Callable[[], Work]]:
    """One epoch of our loop and of the plain one, on the same patients and the same random features."""
    table = ours.table[ours.table["patient"] <= ours.table["patient"][min(lesions, len(ours.table) - 1)]]
    network, rows = ours.network(2), np.arange(len(table))
    features = ours.rng.random((ours.config.views, len(rows), network.spec.map_shape[-1]), np.float32)

    def our_loop() -> Work:
        training = ours.on_features(network, rows, features)

        def work() -> float:
            training.epoch(ours.rng)
            return len(rows)

        return work

    def plain_loop() -> Work:
        epoch = plain_epoch(
            new_network(2, ours.settings), table["patient"].to_numpy(), table["target"].to_numpy()
        )
        in_memory = tf.constant(features)

        def work() -> float:
            epoch(in_memory)
            return len(rows)

        return work

    return {"our_loop": our_loop, "plain_loop": plain_loop}
