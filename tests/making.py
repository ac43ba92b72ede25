"""Inputs that several test files need."""

import os
import re
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from scipy.ndimage import gaussian_filter

from ciffnet import api
from ciffnet.data.synthetic import generate

# Unchecked, a later phase keeps what it trained, however little a few epochs on a few patients gain.
SMALL = {"backbone": "tiny", "width": 16, "views": 2, "monitor": "inner"}
ENGINE = os.environ.get("KERAS_BACKEND", "tensorflow")
OTHER_ENGINE = {"tensorflow": "jax", "jax": "tensorflow"}[ENGINE]
WITHOUT_TENSORFLOW = Path(__file__).parent / "without_tensorflow"


def make_records(folder, patients, seed=0, prefix="SYNTHETIC", **options):
    table = generate(folder, patients, seed=seed, prefix=prefix)
    return api.prepare(folder / "images", table, folder / "records", **{"size": 32, "folds": 2} | options)


# Display P3's primaries and sRGB's, as X, Y and Z under the ICC's white.
P3 = [[0.5151, 0.2412, -0.0011], [0.2920, 0.6922, 0.0419], [0.1571, 0.0666, 0.7841]]
SRGB = [[0.4361, 0.2225, 0.0139], [0.3851, 0.7169, 0.0971], [0.1431, 0.0606, 0.7141]]


def _fixed(*values):
    return struct.pack(f">{len(values)}i", *(round(value * 65536) for value in values))


def linear_light(levels):
    """sRGB's curve, from 0 to 1."""
    return np.where(levels > 0.04045, ((levels + 0.055) / 1.055) ** 2.4, levels / 12.92)


def icc_profile(primaries=P3, curve="formula"):
    """A camera's kind of profile. Its curve is sRGB's as a formula or a table, or a gamma of 2.2."""
    table = np.rint(65535 * linear_light(np.linspace(0, 1, 1024))).astype(">u2")
    curves = {
        "formula": b"para\0\0\0\0\0\3\0\0" + _fixed(2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045),
        "table": b"curv\0\0\0\0" + struct.pack(">I", len(table)) + table.tobytes(),
        "gamma": b"curv\0\0\0\0" + struct.pack(">IHH", 1, 563, 0),
    }
    white = _fixed(0.9642, 1, 0.8249)
    tags = {b"wtpt": b"XYZ \0\0\0\0" + white}
    for colour, primary in zip((b"r", b"g", b"b"), primaries, strict=True):
        tags |= {colour + b"XYZ": b"XYZ \0\0\0\0" + _fixed(*primary), colour + b"TRC": curves[curve]}
    listed, body = struct.pack(">I", len(tags)), b""
    for name, data in tags.items():
        listed += name + struct.pack(">II", 132 + 12 * len(tags) + len(body), len(data))
        body += data
    header = struct.pack(">I4x4s12s12x4s28x", 128 + len(listed + body), b"\4\0\0\0", b"mntrRGB XYZ ", b"acsp")
    return (header + white).ljust(128, b"\0") + listed + body


def textured(seed, size=(96, 96)):
    """An image with a dark spot and grain of its own, by which its copies can be recognised."""
    rng, (width, height) = np.random.default_rng(seed), size
    y, x = np.mgrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
    outline = np.hypot(x, y) + 3 * gaussian_filter(rng.normal(size=x.shape), 6) - rng.uniform(0.4, 0.6)
    shade = 0.7 + 0.25 * np.tanh(10 * outline) + 0.12 * gaussian_filter(rng.normal(size=x.shape), 1.2)
    return Image.fromarray((shade[..., None] * [200, 160, 140]).clip(0, 255).astype(np.uint8))


def python(*arguments, **options):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)


def environment_of(engine):
    """For a process on that engine. Under JAX it has no TensorFlow."""
    return os.environ | {
        "KERAS_BACKEND": engine,
        "PYTHONPATH": str(WITHOUT_TENSORFLOW) if engine == "jax" else "",
    }


def scramble(model, seed=0):
    """Give weights that start at 0 a value, so that no branch is silent."""
    rng = np.random.default_rng(seed)
    for variable in model.trainable_weights:
        variable.assign(variable.numpy() + rng.normal(0, 0.05 if variable.shape else 1, variable.shape))
    return model


def odd_measurements(patients, seed=0, prefix="SYNTHETIC"):
    """A table in which a melanoma's `size` is an ordinary one, but that of some other patient's lesions."""
    rng = np.random.default_rng(seed)
    patient = np.repeat(np.arange(patients), rng.integers(8, 15, patients))
    target = (rng.random(len(patient)) < 0.1).astype(int)
    # On a circle of 10, a step of 3 to 7 leaves the sizes as evenly spread as they were.
    step = np.where(target, rng.uniform(3, 7, len(patient)), 0)
    size = (rng.uniform(0, 10, patients)[patient] + step) % 10 + rng.normal(0, 0.3, len(patient))
    return pd.DataFrame(
        {
            "image_name": [f"{prefix}_{n}" for n in range(len(patient))],
            "patient_id": [f"{prefix}_PATIENT_{n}" for n in patient],
            "target": target,
            "Size (mm)": 100 + 20 * size,
            "lv_noise": np.where(rng.random(len(patient)) < 0.2, np.nan, rng.normal(size=len(patient))),
            "Skin Type": rng.choice(["I", "II", "III", ""], patients)[patient],
        }
    )


def odd_vectors(patients, dimensions, seed=0, spread=0.4):
    """A table and vectors in which a melanoma is an ordinary lesion of some other patient."""
    rng = np.random.default_rng(seed)
    patient = np.repeat(np.arange(patients), rng.integers(5, 15, patients))
    target = (rng.random(len(patient)) < 0.1).astype(int)
    vectors = rng.normal(size=(patients, dimensions))[patient]
    vectors[target == 1] = rng.normal(size=(target.sum(), dimensions))
    names = [f"SYNTHETIC_{n}" for n in range(len(patient))]
    table = pd.DataFrame({"image_name": names, "patient_id": patient, "target": target})
    return table, vectors + rng.normal(0, spread, vectors.shape)


def without_progress(output):
    """The lines of a program's output, except those whose number depends on the machine's speed."""
    progress = re.compile(r"Starting \w+: loading .*|.*: (\d+/\d+, [\d:]+ left|[\d:]+ so far)")
    return [line for line in output.splitlines() if not progress.fullmatch(line)]
