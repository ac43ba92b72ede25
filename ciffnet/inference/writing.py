"""Writing a SavedModel's graph or an ONNX file. Both need Keras on TensorFlow, whatever the engine.

Keras keeps one backend for a process's life. So under JAX, this module runs as a program of its own.
"""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from ciffnet import backend
from ciffnet.evaluation.risk import Calibration
from ciffnet.runs.folder import Run
from tfrecords_tools._support.errors import InputError, RunError
from tfrecords_tools._support.messages import logger
from tfrecords_tools._support.program import run_command


def write_saved_model(
    run: Run, chosen: Mapping[int, int], calibration: Calibration | None, path: Path
) -> None:
    if backend.load() != "tensorflow":
        return _in_own_process("SavedModel", run, chosen, calibration, path)
    from ciffnet.inference import serving
    from ciffnet.runs.networks import load_networks

    known = run.description.records
    serving.save(load_networks(run, chosen), known.size, known.geometry, calibration, path)


def write_onnx(run: Run, chosen: Mapping[int, int], calibration: Calibration | None, path: Path) -> None:
    if backend.load() != "tensorflow":
        return _in_own_process("ONNX model", run, chosen, calibration, path)
    from ciffnet.inference import onnx_file

    onnx_file.save(run, chosen, calibration, path)


def _in_own_process(
    kind: str, run: Run, chosen: Mapping[int, int], calibration: Calibration | None, path: Path
) -> None:
    article = "an" if kind == "ONNX model" else "a"
    logger.info(f"Only TensorFlow can write {article} {kind}, so it does this in a process of its own.")
    request = [kind, str(run.path), list(chosen.items()), calibration, str(path)]
    done = subprocess.run(
        [sys.executable, "-m", __name__, json.dumps(request)],
        env=os.environ | {"KERAS_BACKEND": "tensorflow", "CUDA_VISIBLE_DEVICES": "-1"},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2].removeprefix("Error: ")
        error = InputError if done.returncode == 2 else RunError
        raise error(f"The {kind} was not written. {reason} --format keras needs no TensorFlow.")


def _serve(request: str) -> None:
    kind, run, chosen, calibration, path = json.loads(request)
    write = write_onnx if kind == "ONNX model" else write_saved_model
    write(Run(run), dict(chosen), Calibration(*calibration) if calibration else None, Path(path))


if __name__ == "__main__":
    run_command(_serve)
