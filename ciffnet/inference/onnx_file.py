"""A run's folds as an ONNX file, by Keras's exporter. It needs Keras on TensorFlow, and the onnx extra."""

import logging
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import keras
import onnx

from ciffnet.evaluation.risk import Calibration
from ciffnet.inference.description import NOTICE, onnx_metadata
from ciffnet.inference.keras_model import compose
from ciffnet.inference.onnx_check import check_agreement, refusal
from ciffnet.inference.onnx_graph import OnnxGraph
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
        graph, reference = OnnxGraph(networks, calibration), compose(networks, calibration)
        _check_size(reference, len(chosen))
        model = _converted(graph, reference.input, path)
        _replace_erfc(model.graph)
        _replace_sign_bit(model.graph)
        _require_standard_operators(model)
        _name_lengths(model.graph)
        model.doc_string = NOTICE
        onnx.helper.set_model_props(model, onnx_metadata(run, chosen, calibration))
        path.write_bytes(model.SerializeToString())
        check_agreement(path, reference, networks)


def _check_size(model: keras.Model, folds: int) -> None:
    size = 4 * sum(math.prod(weight.shape) for weight in model.weights)
    if size > _LARGEST_BYTES:
        by_fold = "Export each fold by itself with --fold K, and average their probabilities. Or use"
        raise InputError(
            f"This model's weights take {size / 2**30:.1f} GB, and an ONNX file holds at most 2 GB. "
            f"{by_fold if folds > 1 else 'Use'} --format savedmodel or keras."
        )


def _converted(graph: OnnxGraph, inputs: Mapping[str, keras.KerasTensor], path: Path) -> onnx.ModelProto:
    signature = {
        name: keras.InputSpec(dtype=one.dtype, shape=one.shape, name=name) for name, one in inputs.items()
    }
    try:
        with _quietly():
            graph.export(path, format="onnx", verbose=False, input_signature=[signature], opset_version=OPSET)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # The converter has no error class of its own.
        raise refusal("Keras's exporter failed on it", error) from error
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
        raise refusal(f"ONNX has no operator for its {listing(sorted(foreign))}")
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
