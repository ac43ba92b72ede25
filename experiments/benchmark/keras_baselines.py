"""The baselines, as a competent Keras user would write them: tf.data, one warp, graph mode and prefetching.

They have the same backbone, head, size and batch as ours, and their JPEGs are already in memory.
"""

import keras
import numpy as np
import tensorflow as tf

from ciffnet.config import Config
from ciffnet.models.ciffnet import PHASE_1_LAYERS
from ciffnet.models.losses import compound_loss
from ciffnet.models.network import Network
from experiments.benchmark.timing import Work
from tfrecords_tools.records import Records

# 32 lesions are 352 images in the literal form, whose activations would need some 30 GB. So it takes
# a batch 4 lesions at a time, and accumulates the gradients.
LITERAL_PART = 4


def random_warp(batch: tf.Tensor, config: Config) -> tf.Tensor:
    """Flip, rotate, zoom and shift each square image about its centre, in one projective transform."""
    size = batch.shape[1]
    angle, zoom, flip_x, flip_y, shift_x, shift_y = tf.unstack(
        tf.random.uniform((6, tf.shape(batch)[0]), -1, 1)
    )
    angle, zoom, centre = angle * np.radians(config.rotation), 1 + config.zoom * zoom, (size - 1) / 2
    x, y = (zoom * tf.sign(flip) if config.flip else zoom for flip in (flip_x, flip_y))
    cos, sin, terms = tf.cos(angle), tf.sin(angle), []
    for a, b, shift in ((cos * x, -sin * y, shift_x), (sin * x, cos * y, shift_y)):
        terms += [a, b, centre * (1 - a - b) + config.shift * size * shift]
    return tf.raw_ops.ImageProjectiveTransformV3(
        images=batch,
        transforms=tf.pad(tf.stack(terms, axis=1), [(0, 0), (0, 2)]),
        output_shape=(size, size),
        fill_value=0.0,
        interpolation="BILINEAR",
        fill_mode="REFLECT",
    )


def images(records: Records, config: Config, batch: int, count: int, augmented: bool) -> tf.data.Dataset:
    """Batches of `count` images in all. It ends before the decoding, so none is prefetched in vain."""
    size = records.manifest.size
    jpegs = tf.data.Dataset.from_tensor_slices([records.jpeg(n) for n in range(len(records))])
    data = jpegs.shuffle(len(records)).repeat().take(count)
    data = data.map(lambda j: tf.ensure_shape(tf.io.decode_jpeg(j, 3), (size, size, 3)), tf.data.AUTOTUNE)
    data = data.batch(batch, drop_remainder=count % batch == 0)  # Whole batches have a static shape.
    data = data.map(lambda x: tf.cast(x, tf.float32), tf.data.AUTOTUNE)
    return data.map(lambda x: random_warp(x, config), tf.data.AUTOTUNE) if augmented else data


def input_only(records: Records, config: Config, steps: int, augmented: bool) -> Work:
    data = images(records, config, config.batch_size, steps * config.batch_size, augmented)
    data = data.prefetch(tf.data.AUTOTUNE)
    return lambda: sum(len(batch) for batch in data)


def keras_fit(network: Network, records: Records, steps: int) -> Work:
    batch, composed = network.config.batch_size, network.compose()
    model = keras.Model(composed.input["primary"], composed.output["logit"])
    model.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))
    data = images(records, network.config, batch, steps * batch, True).map(lambda x: (x, tf.zeros(batch)))
    data = data.prefetch(tf.data.AUTOTUNE)

    def work() -> float:
        model.fit(data, verbose=0, shuffle=False)
        return steps * batch

    return work


def literal(network: Network, records: Records, trains: int, parts: int) -> Work:
    """Read and encode 1 + 10 images for each lesion. `trains` is the phase, or 0 for prediction."""
    config, model = network.config, network.compose()
    pool = LITERAL_PART * config.context
    index = tf.constant(np.arange(pool, dtype=np.int32).reshape(LITERAL_PART, -1))
    data = images(records, config, LITERAL_PART + pool, parts * (LITERAL_PART + pool), bool(trains))
    data = data.prefetch(tf.data.AUTOTUNE)
    frozen = PHASE_1_LAYERS if trains == 2 else ()
    trained = [layer for name, layer in network.layers.items() if name not in frozen]
    variables = [v for layer in trained for v in layer.variables if v.trainable]
    optimizer = keras.optimizers.Adam(1e-5, gradient_accumulation_steps=config.batch_size // LITERAL_PART)
    optimizer.build(variables)

    @tf.function
    def step(batch: tf.Tensor) -> tf.Tensor:
        inputs = {"primary": batch[:LITERAL_PART], "context": batch[LITERAL_PART:], "index": index}
        if not trains:
            return model(inputs, training=False)["logit"]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch([v.value for v in variables])
            out = model(inputs, training=trains == 3)
            each = compound_loss(
                tf.zeros(LITERAL_PART), out["logit"], tf.zeros(pool), out["context_logit"], index
            )
            loss = tf.reduce_mean(each)
        optimizer.apply(tape.gradient(loss, [v.value for v in variables]), variables)
        return loss

    def work() -> float:
        for batch in data:
            step(batch).numpy()
        return parts * LITERAL_PART

    return work
