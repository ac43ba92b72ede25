"""`export` and `load`: a run's folds as one model, in a SavedModel, a Keras file or an ONNX file."""

if __name__ == "__main__":  # This comes before the imports, so that `--help` is quick.
    from ciffnet.cli import run_alone

    run_alone("export")

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from ciffnet import backend
from ciffnet.evaluation.operating_point import calibration_at
from ciffnet.inference import saved_model
from ciffnet.runs.folder import Run, describe_choice
from tfrecords_tools._support.errors import InputError, RunError, listing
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
    """Write a model that scores one patient's lesions with the mean of the chosen folds.

    Args:
        run: A trained run.
        out: The SavedModel's folder, or the `.keras` or `.onnx` file.
        fold: One fold, or "all" for every trained one.
        phase: The phase to use. By default it is each fold's last.
        format: What to write.
        sensitivity: The share of positives that `flagged` aims at. By default it is the run's.
        prevalence: The prevalence at your site, for `risk`. By default it is the run's.

    Returns:
        The path of what was written.

    Example:
        ```python
        api.export("runs/first", "saved_model")
        ```
    """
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
    if backend.load() != "tensorflow":
        _export_under_tensorflow(
            opened,
            path,
            fold=fold,
            phase=phase,
            format=format,
            sensitivity=sensitivity,
            prevalence=prevalence,
        )
    elif format == "onnx":
        from ciffnet.inference import onnx_file

        logger.info(
            f"Exporting {describe_choice(chosen)}. Converting and checking a backbone can take minutes."
        )
        with atomic_write(path) as draft:
            onnx_file.save(opened, chosen, calibration, draft)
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
    """Load a run as a functional Keras model.

    Args:
        run: A trained run.
        fold: One fold, or "all" for the mean of every trained one.
        phase: The phase to use. By default it is each fold's last.
        sensitivity: The share of positives that `flagged` aims at. By default it is the run's.
        prevalence: The prevalence at your site, for `risk`. By default it is the run's.

    Returns:
        A model from what `model_inputs` gives to `logit`, `probability`, `risk` and `flagged`.

    Example:
        ```python
        model = api.load("runs/first", fold=0)
        model.summary()
        ```
    """
    opened = Run(run)
    chosen = opened.trained(fold, phase)
    calibration = calibration_at(opened, chosen, sensitivity, prevalence)
    backend.load()
    from ciffnet.inference.keras_model import compose
    from ciffnet.runs.networks import load_networks

    return compose(load_networks(opened, chosen), calibration)


def _export_under_tensorflow(run: Run, out: Path, **flags: Any) -> None:
    """Keras keeps one backend for a process's life, so under JAX the command runs in another process."""
    from ciffnet.models import custom
    from ciffnet.runs.networks import read_spec

    kind = "ONNX model" if flags["format"] == "onnx" else "SavedModel"
    plugins = custom.modules_needed(run.config.fusion, read_spec(run).custom)
    if "__main__" in plugins:
        raise InputError(
            f"Under JAX, another process writes the {kind}, and it cannot import the classes of this script. "
            "Move them into a module, or use --format keras."
        )
    logger.info(f"Only TensorFlow can write the {kind}, so it does this in a process of its own.")
    arguments = [
        f"--{name}={value}"
        for name, value in {"run": run.path, "out": out, **flags}.items()
        if value is not None
    ]
    environment = {"KERAS_BACKEND": "tensorflow", "CUDA_VISIBLE_DEVICES": "-1"}
    if plugins:
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    done = subprocess.run(
        [sys.executable, "-m", "ciffnet.export", *arguments, *(f"--plugin={one}" for one in plugins)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2].removeprefix("Error: ")
        error = InputError if done.returncode == 2 else RunError
        raise error(f"The {kind} was not written. {reason} --format keras needs no TensorFlow.")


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
