"""Inputs that several test files need."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from ciffnet import api
from ciffnet.data.synthetic import generate

SMALL = {"backbone": "tiny", "width": 16, "views": 2}
ENGINE = os.environ.get("KERAS_BACKEND", "tensorflow")
OTHER_ENGINE = {"tensorflow": "jax", "jax": "tensorflow"}[ENGINE]
WITHOUT_TENSORFLOW = Path(__file__).parent / "without_tensorflow"


def make_records(folder, patients, seed=0, prefix="SYNTHETIC", **options):
    table = generate(folder, patients, seed=seed, prefix=prefix)
    return api.prepare(folder / "images", table, folder / "records", **{"size": 32, "folds": 2} | options)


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
