"""The exported graph: one patient's pixels or features to probabilities, as `predict` computes them."""

import unicodedata
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import tensorflow as tf

from ciffnet.data.input_columns import InputColumn
from ciffnet.data.loading import CHECKSUM_BITS
from ciffnet.data.siblings import EMPTY, sorting_weights
from ciffnet.evaluation.calibration import Calibration
from ciffnet.inference.description import argument_names
from ciffnet.inference.keras_model import from_logit
from ciffnet.inference.predictor import fills_with_black
from ciffnet.inference.saved_model.jpeg import as_stored
from ciffnet.models.network import Network, mean_probability
from tfrecords_tools.images.pixels import Geometry
from tfrecords_tools.tables import metadata
from tfrecords_tools.tables.cells import word_key

_IMAGES_AT_ONCE = 32
_FIELDS = {"age": tf.float32, "sex": tf.string, "site": tf.string}


def save(
    networks: Sequence[Network], size: int, geometry: Geometry, calibration: Calibration | None, path: Path
) -> None:
    """Write a SavedModel for what records of this `size` and `geometry` hold: with size 0, no images."""

    def stored(jpegs: tf.Tensor) -> tf.Tensor:
        image = tf.TensorSpec([size, size, 3], tf.uint8)
        return tf.map_fn(lambda jpeg: as_stored(jpeg, size, geometry), jpegs, fn_output_signature=image)

    spec, taken = networks[0].spec, networks[0].metadata
    first = tf.TensorSpec([None, size, size, 3], tf.uint8, "images")
    if not size:
        first = tf.TensorSpec([None, *spec.input_shape], tf.float32, "features")
    encoded = [tf.TensorSpec([None, width]) for width in (metadata.WIDTH, taken.columns_width)]
    score = tf.function(partial(_logit, networks), input_signature=[first, *encoded], autograph=False)
    columns = [
        tf.TensorSpec([None], tf.string if column.classes else tf.float32, name)
        for name, column in zip(argument_names(taken.columns), taken.columns, strict=True)
    ]

    def signature(
        convert: Callable[[tf.Tensor], tf.Tensor],
        content: tf.TensorSpec,
        fields: Sequence[tf.TensorSpec] = (),
    ) -> Any:
        specs = [*columns, *fields] if spec.is_table_only else [content, *columns, *fields]

        def run(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
            given = {one.name: tensor for one, tensor in zip(specs, tensors, strict=True)}
            count = tf.shape(tensors[0])[0]
            inputs = tf.zeros((count, 1)) if spec.is_table_only else convert(tensors[0])
            known = _metadata(*map(given.get, _FIELDS)) if fields else tf.zeros((count, metadata.WIDTH))
            if fields and any(network.uses_context for network in networks):
                known = _of_one_patient(known)
            own = _columns(taken.columns, [given[one.name] for one in columns], count)
            return from_logit(score(inputs, known, own), calibration)

        return tf.function(run, autograph=False).get_concrete_function(*specs)

    forms = {"serving_default": (tf.identity, first)}
    if size:
        forms["serving_jpeg"] = stored, tf.TensorSpec([None], tf.string, "jpegs")
    signatures = {name: signature(*form) for name, form in forms.items()}
    if networks[0].config.metadata:
        fields = [tf.TensorSpec([None], kind, name) for name, kind in _FIELDS.items()]
        signatures |= {
            f"{name.removesuffix('_default')}_metadata": signature(*form, fields)
            for name, form in forms.items()
        }
    module = tf.Module()
    layers = [
        layer
        for network in networks
        for layer in (*network.layers.values(), network.frozen_backbone)
        if layer
    ]
    used = {id(variable): variable.value for layer in layers for variable in layer.variables}
    module.weights = list(used.values())
    try:
        tf.saved_model.save(module, str(path), signatures)
    except tf.errors.OpError as error:
        raise OSError(f"could not write the SavedModel: {error.message}") from None


def _metadata(age: tf.Tensor, *texts: tf.Tensor) -> tf.Tensor:
    """`metadata.encode`, in the graph. An age that is NaN or negative is unknown."""
    scaled = (tf.minimum(age, metadata.OLDEST) - metadata.AGE_CENTRE) / metadata.AGE_UNIT
    columns = [tf.where((age >= 0)[:, None], tf.stack([tf.ones_like(age), scaled], axis=1), 0.0)]
    for field, text in zip(metadata.CATEGORIES, texts, strict=True):
        words = metadata.words_of(field)
        matches = tf.cast(tf.strings.lower(tf.strings.strip(text))[:, None] == list(words), tf.float32)
        columns.append(matches @ tf.one_hot(list(words.values()), len(metadata.CATEGORIES[field])))
    return tf.concat(columns, axis=1)


def _of_one_patient(known: tf.Tensor) -> tf.Tensor:
    """Pass the metadata on, unless it has two sexes, as when a server batches several patients' calls."""
    sexes = tf.reduce_max(tf.boolean_mask(known, metadata.FIELD_OF == 1, axis=1), axis=0)
    message = "These lesions are both male and female. Give one patient in each call, with batching off."
    with tf.control_dependencies([tf.debugging.assert_less(tf.reduce_sum(sexes), 2.0, message)]):
        return tf.identity(known)


def _columns(columns: Sequence[InputColumn], tensors: Sequence[tf.Tensor], count: tf.Tensor) -> tf.Tensor:
    """`input_columns.encode`, in the graph. NaN is unknown, and so is a word that is no class."""
    one_hots, known, values = [tf.zeros((count, 0))], [], []
    for column, cells in zip(columns, tensors, strict=True):
        cells = cells[:, None]
        if column.classes:
            keys = tf.strings.lower(tf.strings.regex_replace(cells, r"[\s\p{Z}]", ""), "utf-8")
            keys = tf.strings.regex_replace(keys, r"^(\d+)\.0$", r"\1")
            # TensorFlow cannot normalize Unicode, so both ways of writing an accent are compared.
            composed = list(map(word_key, column.classes))
            decomposed = [unicodedata.normalize("NFD", key) for key in composed]
            one_hots.append(tf.cast((keys == composed) | (keys == decomposed), tf.float32))
        else:
            known.append(tf.cast(tf.math.is_finite(cells), tf.float32))
            values.append(tf.where(tf.math.is_finite(cells) & (cells != 0), cells, 0.0))
    return tf.concat([*one_hots, *known, *values], axis=1)


def _logit(networks: Sequence[Network], images: tf.Tensor, known: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
    count, config = tf.shape(images)[0], networks[0].config
    known = tf.concat([known, columns], axis=1) if config.metadata else columns
    if networks[0].spec.takes_features:
        order = networks[0].spec.order
        keys = _weighted_sums(tf.gather(images, order, axis=1) if order else images)
    else:
        keys = _image_keys(images)
    index = _siblings(keys, known, config.scoring_context, merge_copies=not networks[0].spec.takes_features)
    if any(map(fills_with_black, networks)):
        images = tf.concat([images, tf.zeros_like(images[:1])], axis=0)
        index = tf.pad(index, [(0, 0), (0, config.context - tf.shape(index)[1])], constant_values=EMPTY)
        index, known = tf.where(index == EMPTY, count, index), tf.pad(known, [(0, 1), (0, 0)])
    vectors = _vectors(networks, images)
    if networks[0].metadata.width:
        vectors = tf.concat([vectors, tf.repeat(known[:, None], vectors.shape[1], axis=1)], axis=-1)
    vectors = tf.split(vectors, [len(n.extractors) for n in networks], axis=1)
    logits = []
    for network, own in zip(networks, vectors, strict=True):
        inputs = {"primary": own[:count, 0], "context": own[:, -1], "index": index}
        logits.append(
            network.head({name: inputs[name] for name in network.head.input}, training=False)["logit"]
        )
    return mean_probability(logits)


def _vectors(networks: Sequence[Network], images: tf.Tensor) -> tf.Tensor:
    """A few images at a time, so that memory does not grow with the patient."""
    steps = (tf.shape(images)[0] + _IMAGES_AT_ONCE - 1) // _IMAGES_AT_ONCE
    shape = None, sum(len(n.extractors) for n in networks), networks[0].feature_size

    def step(n: tf.Tensor, done: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
        part, size = images[n * _IMAGES_AT_ONCE : (n + 1) * _IMAGES_AT_ONCE], networks[0].spec.size
        part = tf.cast(part, tf.float32)
        if size and part.shape[1] != size:
            part = tf.image.resize(part, (size, size), antialias=True)
        return n + 1, done.write(n, _encode(networks, part))

    empty = tf.TensorArray(tf.float32, steps, infer_shape=False, element_shape=shape)
    return tf.while_loop(lambda n, _: n < steps, step, (0, empty), parallel_iterations=1)[1].concat()


def _encode(networks: Sequence[Network], inputs: tf.Tensor) -> tf.Tensor:
    """The vectors of each network's extractors, as (n, extractors, features). A frozen backbone runs once."""
    if frozen := networks[0].frozen_backbone:
        inputs = frozen(inputs, training=False)
    return tf.stack(
        [one(inputs, training=False) for network in networks for one in network.extractors.values()], 1
    )


def _image_keys(images: tf.Tensor) -> tf.Tensor:
    """`Images.keys`, in the graph."""
    totals = tf.reduce_sum(tf.cast(tf.reduce_sum(tf.cast(images, tf.int32), axis=(2, 3)), tf.int64), axis=1)
    return totals * 2**CHECKSUM_BITS + tf.bitcast(tf.fingerprint(images), tf.int64) % 2**CHECKSUM_BITS


def _weighted_sums(vectors: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(vectors, tf.float64) * sorting_weights(vectors.shape[1]), axis=1)


def _siblings(keys: tf.Tensor, known: tf.Tensor, limit: int, merge_copies: bool) -> tf.Tensor:
    """`Siblings.index`, for one patient who has one image of each lesion."""
    order = tf.argsort(_weighted_sums(known), stable=True)
    order = tf.gather(order, tf.argsort(tf.gather(keys, order), stable=True))
    candidates, own_place = order, tf.argsort(order)
    if merge_copies:
        copy_of = tf.unique(tf.gather(keys, order)).idx
        candidates = tf.gather(order, tf.math.segment_min(tf.range(tf.size(order)), copy_of))
        own_place = tf.gather(copy_of, own_place)
    others = tf.size(candidates) - 1
    slots = tf.maximum(tf.minimum(others, limit), 1)
    places = (2 * tf.range(slots) + 1) * others // (2 * slots)
    places += tf.cast(places >= own_place[:, None], tf.int32)  # Each lesion skips itself.
    return tf.where(others > 0, tf.gather(candidates, tf.minimum(places, others)), EMPTY)
