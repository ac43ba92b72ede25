"""The rows that time whole commands, each in a new process, from its start to its exit."""

import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ciffnet import api
from ciffnet.data.synthetic import generate
from experiments.benchmark.pytorch import race_with_pytorch
from experiments.benchmark.timing import Row, Setup, Work, race, ratio

_SUBMISSION_PATIENTS = 1053  # They have about 10,000 lesions.
_TIMM_SCRIPT = """
import sys, pathlib, timm, torch
from PIL import Image
model = timm.create_model("tf_efficientnet_b0", num_classes=1).eval()
transform = timm.data.create_transform(224)
images = [transform(Image.open(file).convert("RGB")) for file in pathlib.Path(sys.argv[1]).iterdir()]
with torch.inference_mode():
    print(model(torch.stack(images)).sigmoid().tolist())
"""
_STOP = "keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: os._exit(0))"
_KERAS_SCRIPT = f"""
import os, sys, keras, numpy
shape = int(sys.argv[1]), int(sys.argv[1]), 3
options = dict(weights=None, classes=1, classifier_activation=None)
model = keras.applications.EfficientNetB0(input_shape=shape, **options)
model.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))
model.fit(numpy.zeros((64, *shape), "float32"), numpy.zeros(64), callbacks=[{_STOP}])
"""
_OUR_SCRIPT = """
import os, sys
from ciffnet.cli import main
from ciffnet.training import forecast
forecast.Forecast.count = lambda *_: os._exit(0)
main()
"""


def _running(*command: object) -> Callable[[], Work]:
    def work() -> float:
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
        return 1

    return lambda: work


def one_patient(setup: Setup) -> Row:
    """`predict` on nine images, over the time of a timm script with one B0 and random weights."""
    folder = generate(setup.scratch / "patient", 2, size=256).with_name("images")
    for file in sorted(folder.iterdir())[9:]:
        file.unlink()
    flags = "--run", setup.run, "--images", folder, "--out", setup.scratch / "nine.csv"
    makers = {
        "ours": _running(sys.executable, "-m", "ciffnet", "predict", *flags),
        "timm": _running(setup.pytorch, "-c", _TIMM_SCRIPT, folder),
    }
    row = race(makers, setup.repeats)
    seconds = {
        f"one_patient_{name}_seconds": 1 / np.median(own) for name, own in row["lesions_per_second"].items()
    }
    return row | {"ratios": {"one_patient": ratio(row, "timm", "ours")}, "figures": seconds}


def first_batch(setup: Setup) -> Row:
    """From `train` to the end of its first batch, over the time of a plain Keras script."""
    table, runs = generate(setup.scratch / "cohort", 20), iter(range(setup.repeats + 1))
    records = api.prepare(table.with_name("images"), table, setup.scratch / "cohort/records", size=setup.size)
    flags = "--records", records.path, "--backbone", "efficientnet-b0", "--weights", "none", "--fold", 0

    def ours() -> float:
        run = setup.scratch / f"run{next(runs)}"
        return _running(sys.executable, "-c", _OUR_SCRIPT, "train", *flags, "--run", run)()()

    row = race(
        {"ours": lambda: ours, "keras": _running(sys.executable, "-c", _KERAS_SCRIPT, setup.size)},
        setup.repeats,
    )
    seconds = {
        f"first_batch_{name}_seconds": 1 / np.median(own) for name, own in row["lesions_per_second"].items()
    }
    return row | {"ratios": {"first_batch": ratio(row, "keras", "ours")}, "figures": seconds}


def submission(setup: Setup) -> Row:
    """One whole `predict` on records, with context and the image check, over PyTorch's bare passes."""
    table = generate(
        setup.scratch / "test", 10 if setup.quick else _SUBMISSION_PATIENTS, size=64, prefix="TEST"
    )
    records = api.prepare(table.with_name("images"), table, setup.scratch / "test/records", size=setup.size)
    flags = "--run", setup.run, "--records", records.path, "--out", Path(setup.scratch, "submission.csv")
    row, started = race_with_pytorch({}, setup, "predict", 32, 320), time.perf_counter()
    _running(sys.executable, "-m", "ciffnet", "predict", *flags)()()
    row["lesions_per_second"]["ours"] = [len(records) / (time.perf_counter() - started)] * setup.repeats
    return row | {"ratios": {"submission": ratio(row, "ours", "pytorch")}}
