"""The check that an ONNX file scores generated patients as the Keras model does."""

from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np
import onnxruntime

from ciffnet.data.siblings import EMPTY
from ciffnet.data.synthetic import draw_lesion
from ciffnet.inference.scoring import fills_with_black
from ciffnet.models.network import Network
from tfrecords_tools._support.errors import InputError

Arrays = dict[str, np.ndarray]
# Each patient's lesions, rows of context, and slots. The graph is traced with none of these lengths known.
_PATIENTS = ((1, 1, 1), (3, 2, 4))
_TOLERANCE = 1e-4
# Near 0 and 1 a probability hides a wrong logit, so logits are compared too, in proportion to their size.
_LOGIT_TOLERANCE = 2e-3
_SKIN = np.array([226, 188, 168])
_FATAL_ONLY = 4  # onnxruntime would print an error as well as raise it.


def refusal(reason: str, error: Exception | None = None) -> InputError:
    if error:
        reason += f" ({(str(error).strip().splitlines() or [type(error).__name__])[0][:300]})"
    return InputError(
        f"This model cannot be exported to ONNX: {reason}. Use --format savedmodel or keras for it."
    )


def check_agreement(path: Path, reference: keras.Model, networks: Sequence[Network]) -> None:
    rng, options = np.random.default_rng(0), onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    patients = [_generated(reference, *lengths, rng) for lengths in _PATIENTS]
    try:
        session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        names = list(reference.output)
        results = [dict(zip(names, session.run(names, inputs), strict=True)) for inputs in patients]
    except Exception as error:  # onnxruntime's errors share no other base class.
        raise refusal("onnxruntime cannot run what the converter made of it", error) from error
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
        raise refusal(f"its {name} has the shape {found.shape} in onnxruntime, and {expected.shape} in Keras")
    allowed = _LOGIT_TOLERANCE * (1 + np.abs(expected)) if name == "logit" else _TOLERANCE
    gaps = np.abs(found - expected)
    if not (gaps <= allowed).all():  # NaN fails this too.
        raise refusal(f"on generated inputs, onnxruntime's {name} differs from Keras's by {gaps.max():.2g}")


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
