"""`export` and `load`: a run's folds as one model, in a SavedModel, a Keras file or an ONNX file."""

if __name__ == "__main__":  # This comes before the imports, so that `--help` is quick.
    from ciffnet.cli import run_alone

    run_alone("export")

from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from ciffnet import backend
from ciffnet.evaluation.operating_point import calibration_at
from ciffnet.inference import saved_model
from ciffnet.inference.writing import write_onnx
from ciffnet.runs.folder import Run, describe_choice
from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools._support.files import PathLike, atomic_write
from tfrecords_tools._support.messages import logger
from tfrecords_tools._support.outputs import Output, guard_outputs, holds

# The formats that are one file. Each one's name is also its file's ending.
_FILES = {"keras": "a Keras file", "onnx": "an ONNX file"}
# A Keras file is a zip file whose description of the layers is not compressed.
_MARKS = {"keras": rb'PK.*"module": "ciffnet\.', "onnx": rb"\x08.*ciffnet_version"}
_ONNX_PACKAGES = ("onnx", "onnxruntime", "tf2onnx")


def export(
    run: PathLike,
    out: PathLike,
    *,
    fold: int | str = "all",
    phase: int | None = None,
    format: Literal["savedmodel", "keras", "onnx"] = "savedmodel",
    sensitivity: float | None = None,
    prevalence: float | None = None,
) -> Path:
    """Write a model that averages the chosen folds. The arguments are `ciffnet export`'s flags."""
    opened, path = Run(run), Path(out)
    _check_ending(path, format)
    if format == "savedmodel":
        guard_outputs(folders={"--out": path})
    else:
        guard_outputs(files={"--out": Output(path, f"{_FILES[format]} of ciffnet's", holds(_MARKS[format]))})
    if format == "keras":
        model = load(run, fold, phase, sensitivity=sensitivity, prevalence=prevalence)
        with atomic_write(path) as draft:
            model.save(draft)
        return path
    if format == "onnx":
        _require_onnx_extra()
    chosen = opened.trained(fold, phase)
    calibration = calibration_at(opened, chosen, sensitivity, prevalence)
    if format == "onnx":
        logger.info(
            f"Exporting {describe_choice(chosen)}. Converting and checking a backbone can take minutes."
        )
        with atomic_write(path) as draft:
            write_onnx(opened, chosen, calibration, draft)
    else:
        saved_model.write_folder(opened, chosen, calibration, path)
    return path


def load(
    run: PathLike,
    fold: int | str = "all",
    phase: int | None = None,
    *,
    sensitivity: float | None = None,
    prevalence: float | None = None,
) -> Any:
    """The Keras model of a fold, or the mean of all trained ones. See docs/training.md."""
    opened = Run(run)
    chosen = opened.trained(fold, phase)
    calibration = calibration_at(opened, chosen, sensitivity, prevalence)
    backend.load()
    from ciffnet.inference.keras_model import compose
    from ciffnet.runs.networks import load_networks

    return compose(load_networks(opened, chosen), calibration)


def _check_ending(path: Path, format: str) -> None:
    ending = path.suffix.removeprefix(".")
    if format in _FILES:
        if ending != format:
            raise InputError(
                f"With --format {format}, --out must end in .{format}, as {path.name}.{format} does."
            )
    elif format != "savedmodel":
        raise InputError(f"--format must be savedmodel, keras or onnx, not {format!r}.")
    elif ending in _FILES and not path.is_dir():
        raise InputError(
            f"--out {path} names {_FILES[ending]}, and a SavedModel is a folder. Add --format {ending}, or "
            "leave the ending out."
        )


def _require_onnx_extra() -> None:
    if absent := [name for name in _ONNX_PACKAGES if not find_spec(name)]:
        raise InputError(
            f"--format onnx needs the onnx extra: pip install '.[onnx]' (not installed: {listing(absent)})."
        )
