"""The exported graph: one patient's pixels or features to probabilities, as `predict` computes them."""

import unicodedata
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from ciffnet.backend.tensorflow.backbone_pass import TensorFlowPass
from ciffnet.data.siblings import EMPTY, GOLDEN_PER_MILLE
from ciffnet.evaluation.risk import Calibration
from ciffnet.inference.keras_model import from_logit
from ciffnet.inference.resizing import as_stored
from ciffnet.inference.scoring import fills_with_black
from ciffnet.inference.served_columns import argument_names
from ciffnet.models.network import Network, mean_probability
from tfrecords_tools import metadata
from tfrecords_tools.input_columns import InputColumn
from tfrecords_tools.kept import word_key
from tfrecords_tools.pixels import Geometry

_IMAGES_AT_ONCE = 32
_STRIDES_TRIED = 32  # Under 9 million, one of so many numbers in a row shares no divisor with a length.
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
    used = {id(v): v.value for network in networks for part in network.parts.values() for v in part.variables}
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


def _columns(columns: Sequence[InputColumn], tensors: Sequence[tf.Tensor], count: tf.Tensor) -> tf.Tensor:
    """`input_columns.encode`, in the graph. NaN is unknown, and so is a word that is no class."""
    ticks, known, values = [tf.zeros((count, 0))], [], []
    for column, cells in zip(columns, tensors, strict=True):
        cells = cells[:, None]
        if column.classes:
            keys = tf.strings.lower(tf.strings.regex_replace(cells, r"[\s\p{Z}]", ""), "utf-8")
            keys = tf.strings.regex_replace(keys, r"^(\d+)\.0$", r"\1")
            # TensorFlow cannot normalize Unicode, so both ways of writing an accent are compared.
            composed = list(map(word_key, column.classes))
            decomposed = [unicodedata.normalize("NFD", key) for key in composed]
            ticks.append(tf.cast((keys == composed) | (keys == decomposed), tf.float32))
        else:
            known.append(tf.cast(tf.math.is_finite(cells), tf.float32))
            values.append(tf.where(tf.math.is_finite(cells) & (cells != 0), cells, 0.0))
    return tf.concat([*ticks, *known, *values], axis=1)


def _logit(networks: Sequence[Network], images: tf.Tensor, known: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
    count = tf.shape(images)[0]
    spec, context = networks[0].spec, networks[0].config.context
    if spec.is_identity:
        by_name = tf.gather(images, spec.order, axis=1) if spec.order else images
        checksums = _checksums(tf.concat([by_name, columns], axis=1))
        tie_break = tf.linalg.matvec(known, metadata.AS_ONE_NUMBER)
        index = _ring_of_vectors(checksums, tie_break, context, striding=bool(networks[0].config.inputs))
    else:
        order = tf.argsort(_checksums(columns), stable=True) if columns.shape[1] else tf.range(count)
        index = _ring(_checksums(images), order, context)
    known = tf.concat([known, columns], axis=1) if networks[0].config.metadata else columns
    if any(map(fills_with_black, networks)):
        images = tf.concat([images, tf.zeros_like(images[:1])], axis=0)
        index, known = tf.where(index == EMPTY, count, index), tf.pad(known, [(0, 1), (0, 0)])
    vectors = _vectors(networks, images)
    if networks[0].metadata.width:
        vectors = tf.concat([vectors, tf.repeat(known[:, None], vectors.shape[1], axis=1)], axis=-1)
    vectors = tf.split(vectors, [len(n.extractors) for n in networks], axis=1)
    logits = [
        network.classify(own[:count, 0], own[:, -1], index, training=False)["logit"]
        for network, own in zip(networks, vectors, strict=True)
    ]
    return mean_probability(logits)


def _vectors(networks: Sequence[Network], images: tf.Tensor) -> tf.Tensor:
    """A few images at a time, so that memory does not grow with the patient."""
    steps = (tf.shape(images)[0] + _IMAGES_AT_ONCE - 1) // _IMAGES_AT_ONCE
    shape = None, sum(len(n.extractors) for n in networks), networks[0].features

    def step(n: tf.Tensor, done: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
        part, size = images[n * _IMAGES_AT_ONCE : (n + 1) * _IMAGES_AT_ONCE], networks[0].spec.size
        part = tf.cast(part, tf.float32)
        if size and part.shape[1] != size:
            part = tf.image.resize(part, (size, size), antialias=True)
        return n + 1, done.write(n, _encode(networks, part))

    empty = tf.TensorArray(tf.float32, steps, infer_shape=False, element_shape=shape)
    return tf.while_loop(lambda n, _: n < steps, step, (0, empty), parallel_iterations=1)[1].concat()


def _encode(networks: Sequence[Network], inputs: tf.Tensor) -> tf.Tensor:
    """The vectors of each network's roles, as (n, roles, features). A backbone that they share runs once."""
    maps: dict[int, tf.Tensor] = {}

    def once(backbone: keras.Model, images: tf.Tensor) -> tf.Tensor:
        if id(backbone) not in maps:
            maps[id(backbone)] = TensorFlowPass(backbone).predict(images)
        return maps[id(backbone)]

    return tf.stack([one.encode(inputs, role, False, once) for one in networks for role in one.extractors], 1)


def _checksums(inputs: tf.Tensor) -> tf.Tensor:
    """Those of `decoding.checksum`."""
    return tf.bitcast(tf.fingerprint(inputs), tf.int64)


def _ring_of_vectors(checksums: tf.Tensor, tie_break: tf.Tensor, count: int, striding: bool) -> tf.Tensor:
    """`context.ring_of_vectors`, for one patient."""
    order = tf.argsort(tie_break, stable=True)
    order = tf.gather(order, tf.argsort(tf.gather(checksums, order), stable=True))
    start = tf.searchsorted(tf.gather(checksums, order), checksums)[:, None]
    own_place, steps, length = tf.argsort(order)[:, None], tf.range(count), tf.size(order)
    others = tf.maximum(length - 1, 1)
    places = (start + ((steps + 1) * _stride(others) if striding else steps)) % others
    places += tf.cast(places >= own_place, tf.int32)  # Each steps over itself.
    return tf.where(steps < length - 1, tf.gather(order, places % length), EMPTY)


def _stride(length: tf.Tensor) -> tf.Tensor:
    """That of `context._strides`."""
    candidates = length * GOLDEN_PER_MILLE // 1000 + tf.range(_STRIDES_TRIED)
    divisors = tf.range(2, length + 1)
    repeating = tf.reduce_any((length % divisors == 0) & (candidates[:, None] % divisors == 0), axis=1)
    return tf.reduce_min(tf.boolean_mask(candidates, ~repeating))


def _ring(checksums: tf.Tensor, order: tf.Tensor, count: int) -> tf.Tensor:
    """`context.ring`, for one patient. Of an image's copies, the first in `order` is in it."""
    distinct = tf.unique(tf.sort(checksums)).y
    place, length = tf.searchsorted(distinct, checksums), tf.size(distinct)
    first = tf.gather(order, tf.math.unsorted_segment_min(tf.argsort(order), place, length))
    steps = tf.range(1, count + 1)
    return tf.where(steps < length, tf.gather(first, (place[:, None] + steps) % length), EMPTY)
