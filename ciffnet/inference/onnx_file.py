"""A run's folds as an ONNX file, by Keras's exporter. It needs Keras on TensorFlow, and the onnx extra."""

import logging
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import keras
import numpy as np
import onnx
import onnxruntime
from keras import ops

from ciffnet.data.siblings import EMPTY
from ciffnet.data.synthetic import draw_lesion
from ciffnet.evaluation.calibration import Calibration
from ciffnet.inference.description import NOTICE, onnx_metadata
from ciffnet.inference.keras_model import compose
from ciffnet.inference.predictor import fills_with_black
from ciffnet.layers.base import Tensor
from ciffnet.models.network import Network
from ciffnet.runs.folder import Run
from ciffnet.runs.networks import load_networks
from tfrecords_tools._support.errors import InputError, listing

OPSET = 17
_LARGEST_BYTES = 2**31 - 1  # An ONNX file is one protocol buffer, which cannot be larger.


def save(run: Run, chosen: Mapping[int, int], calibration: Calibration | None, path: Path) -> None:
    """Write the file, and raise InputError unless onnxruntime then scores with it as Keras does."""
    # On a GPU, Keras would multiply with fewer bits than onnxruntime, and the two would seem to disagree.
    with keras.device("cpu:0"):
        networks = load_networks(run, chosen)
        reference = compose(networks, calibration)
        graph = _AddingBlack(reference) if any(map(fills_with_black, networks)) else reference
        _check_size(reference, len(chosen))
        model = _converted(graph, reference.input, path)
        _replace_erfc(model.graph)
        _replace_sign_bit(model.graph)
        _require_standard_operators(model)
        _name_lengths(model.graph)
        model.doc_string = NOTICE
        onnx.helper.set_model_props(model, onnx_metadata(run, chosen, calibration))
        path.write_bytes(model.SerializeToString())
        _check_agreement(path, reference, networks)


def _check_size(model: keras.Model, folds: int) -> None:
    size = 4 * sum(math.prod(weight.shape) for weight in model.weights)
    if size > _LARGEST_BYTES:
        by_fold = "Export each fold by itself with --fold K, and average their probabilities. Or use"
        raise InputError(
            f"This model's weights take {size / 2**30:.1f} GB, and an ONNX file holds at most 2 GB. "
            f"{by_fold if folds > 1 else 'Use'} --format savedmodel or keras."
        )


def _converted(graph: keras.Model, inputs: Mapping[str, keras.KerasTensor], path: Path) -> onnx.ModelProto:
    signature = {
        name: keras.InputSpec(dtype=one.dtype, shape=one.shape, name=name) for name, one in inputs.items()
    }
    try:
        with _quietly():
            graph.export(path, format="onnx", verbose=False, input_signature=[signature], opset_version=OPSET)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # The converter has no error class of its own.
        raise _refusal("Keras's exporter failed on it", error) from error
    return onnx.load_model_from_string(path.read_bytes())


@contextmanager
def _quietly() -> Iterator[None]:
    """The converter logs each step that it skips, with a traceback. The checks say what matters."""
    logger = logging.getLogger("tf2onnx")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)


def _replace_erfc(graph: onnx.GraphProto) -> None:
    """TensorFlow computes GELU with erfc, which ONNX lacks and the converter leaves. It is 1 - erf."""
    places = [place for place, node in enumerate(graph.node) if node.op_type == "Erfc"]
    if places:
        graph.initializer.append(onnx.helper.make_tensor("erfc_one", onnx.TensorProto.FLOAT, [], [1.0]))
    for place in reversed(places):
        node = graph.node.pop(place)
        erf = f"{node.output[0]}_erf"
        graph.node.insert(place, onnx.helper.make_node("Erf", node.input, [erf]))
        graph.node.insert(place + 1, onnx.helper.make_node("Sub", ["erfc_one", erf], node.output))


def _replace_sign_bit(graph: onnx.GraphProto) -> None:
    """Keras's `argmax` reads the sign bit, which ONNX cannot, so as to rank -0 under 0.

    Without the two operators that pick the bit out, its test becomes `x < 0`. That ties the two zeros, and
    `peak` has the same value whichever is chosen.
    """
    casts = {node.output[0]: node for node in graph.node if node.op_type == "Bitcast"}
    masks = [node for node in graph.node if node.op_type == "BitwiseAnd" and node.input[0] in casts]
    constants = {node.input[1] for node in masks}
    for mask in masks:
        for node in casts[mask.input[0]], mask:
            node.CopyFrom(onnx.helper.make_node("Identity", node.input[:1], node.output, node.name))
    # onnxruntime would warn of an unused constant.
    unused = constants - {name for node in graph.node for name in node.input}
    for constant in [one for one in graph.initializer if one.name in unused]:
        graph.initializer.remove(constant)


def _require_standard_operators(model: onnx.ModelProto) -> None:
    """The converter keeps an operator that it does not know, under TensorFlow's name, and raises nothing."""
    foreign = {node.op_type for node in model.graph.node if node.domain or not onnx.defs.has(node.op_type)}
    if foreign:
        raise _refusal(f"ONNX has no operator for its {listing(sorted(foreign))}")
    # It also declares a second set of operators, which is not used and which some runtimes lack.
    del model.opset_import[:]
    model.opset_import.append(onnx.helper.make_opsetid("", OPSET))


def _name_lengths(graph: onnx.GraphProto) -> None:
    """Put words in the place of the converter's `unk__12`, for whoever inspects the inputs and outputs."""
    for tensor in *graph.input, *graph.output:
        lengths = ["context_rows" if tensor.name.startswith("context") else "lesions"]
        if tensor.name in ("index", "attention"):
            lengths.append("slots")
        for axis, length in zip(tensor.type.tensor_type.shape.dim, lengths, strict=False):
            axis.dim_param = length


class _AddingBlack(keras.Model):
    """A model that was trained with black images in its empty slots, which puts them there itself.

    An index of -1 is then right for every ONNX model.
    """

    def __init__(self, model: keras.Model) -> None:
        super().__init__(name="ciffnet")
        self.model, self.built = model, True

    def call(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        outputs = dict(self.model(_with_black_in_gaps(inputs), training=False))
        if "context_logit" in outputs:
            outputs["context_logit"] = outputs["context_logit"][1:]
        return outputs


def _with_black_in_gaps(given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Put a black image, of which nothing is known, before the context, and point the empty slots at it."""
    filled = dict(given) | {"index": given["index"] - EMPTY}
    for name in "context", "context_metadata":
        if name in given:
            filled[name] = ops.concatenate([ops.zeros_like(given[name][:1]), given[name]], axis=0)
    return filled


Arrays = dict[str, np.ndarray]
# Each patient's lesions, rows of context, and slots. The graph is traced with none of these lengths known.
_PATIENTS = ((1, 1, 1), (3, 2, 4))
_TOLERANCE = 1e-4
# Near 0 and 1 a probability hides a wrong logit, so logits are compared too, in proportion to their size.
_LOGIT_TOLERANCE = 2e-3
_SKIN = np.array([226, 188, 168])
_FATAL_ONLY = 4  # onnxruntime would print an error as well as raise it.


def _refusal(reason: str, error: Exception | None = None) -> InputError:
    if error:
        reason += f" ({(str(error).strip().splitlines() or [type(error).__name__])[0][:300]})"
    return InputError(
        f"This model cannot be exported to ONNX: {reason}. Use --format savedmodel or keras for it."
    )


def _check_agreement(path: Path, reference: keras.Model, networks: Sequence[Network]) -> None:
    rng, options = np.random.default_rng(0), onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    patients = [_generated(reference, *lengths, rng) for lengths in _PATIENTS]
    try:
        session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        names = list(reference.output)
        results = [dict(zip(names, session.run(names, inputs), strict=True)) for inputs in patients]
    except Exception as error:  # onnxruntime's errors share no other base class.
        raise _refusal("onnxruntime cannot run what the converter made of it", error) from error
    adds_black = any(map(fills_with_black, networks))
    for inputs, found in zip(patients, results, strict=True):
        expected = _keras_scores(reference, _with_black_last(inputs) if adds_black else inputs)
        for name in ("logit", "probability", "risk"):
            if name in found:
                _compare(name, found[name], expected[name])


def _keras_scores(model: keras.Model, inputs: Arrays) -> Arrays:
    """A lone row is given twice: for a single image, oneDNN's convolutions can be 100 times slower."""
    lesions = len(inputs["primary" if "primary" in inputs else "primary_metadata"])
    doubled = {name: np.repeat(rows, 2, axis=0) if len(rows) == 1 else rows for name, rows in inputs.items()}
    outputs = model(doubled, training=False)
    return {name: keras.ops.convert_to_numpy(values)[:lesions] for name, values in outputs.items()}


def _compare(name: str, found: np.ndarray, expected: np.ndarray) -> None:
    if found.shape != expected.shape:
        raise _refusal(
            f"its {name} has the shape {found.shape} in onnxruntime, and {expected.shape} in Keras"
        )
    allowed = _LOGIT_TOLERANCE * (1 + np.abs(expected)) if name == "logit" else _TOLERANCE
    gaps = np.abs(found - expected)
    if not (gaps <= allowed).all():  # NaN fails this too.
        raise _refusal(f"on generated inputs, onnxruntime's {name} differs from Keras's by {gaps.max():.2g}")


def _generated(model: keras.Model, lesions: int, rows: int, slots: int, rng: np.random.Generator) -> Arrays:
    inputs: Arrays = {}
    for name, one in model.input.items():
        count = rows if name.startswith("context") else lesions
        if name == "index":
            inputs[name] = rng.integers(EMPTY, rows, (lesions, slots))
            inputs[name][0] = EMPTY
        elif name.endswith("metadata"):
            inputs[name] = rng.integers(0, 2, (count, one.shape[1]))
        elif len(one.shape) == 4:
            # Noise would drive a pretrained backbone far outside its usual range, where rounding is larger.
            drawn = [draw_lesion(rng.uniform(0, 7), n == 1, _SKIN, one.shape[1], rng) for n in range(count)]
            inputs[name] = np.array(drawn)
        else:
            inputs[name] = rng.normal(size=(count, one.shape[1]))
    return {name: values.astype(model.input[name].dtype) for name, values in inputs.items()}


def _with_black_last(inputs: Arrays) -> Arrays:
    """The Keras model must be given the black image that the ONNX model adds by itself."""
    filled = {
        name: np.concatenate([values, np.zeros_like(values[:1])])
        for name, values in inputs.items()
        if name.startswith("context")
    }
    black = len(next(iter(filled.values()))) - 1
    return inputs | filled | {"index": np.where(inputs["index"] == EMPTY, np.int32(black), inputs["index"])}
