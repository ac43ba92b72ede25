"""The scripts in `examples/` run as they stand, and the library leaves its user's process as it was."""

import os
from pathlib import Path

import pytest

from tests.making import python

EXAMPLES = Path(__file__).parents[1] / "examples"


def output_of(example, folder):
    done = python(EXAMPLES / example, folder)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("example", ["own_parts.py", "own_features.py"])
def test_context_helps_where_only_siblings_reveal_a_melanoma(example, tmp_path):
    assert "Patient context helps" in output_of(example, tmp_path)


def test_keras_fit_learns_from_the_siblings(tmp_path):
    """Without them, only the four in ten melanomas that look atypical could be found, for an AUC of 0.7."""
    assert float(output_of("keras_fit.py", tmp_path).split()[-1]) > 0.8


WATCHING = """
import ctypes, gc, logging, os, random, signal, sys, warnings
from types import SimpleNamespace
import numpy as np

environment = dict(os.environ)
import ciffnet, ciffnet.api, ciffnet.baselines
assert dict(os.environ) == environment and "keras" not in sys.modules
import keras, tensorflow, matplotlib.figure, scipy.stats, sklearn.metrics  # What these change is their own.
from ciffnet import api

# The C library is left with no `mallopt`, so that a call to it fails.
libc, open_library = SimpleNamespace(malloc_trim=lambda pad: None), ctypes.CDLL
ctypes.CDLL = lambda name, *args, **more: open_library(name, *args, **more) if name else libc

def state():
    loggers = [logging.getLogger(name) for name in ("", "ciffnet", "tensorflow")]
    return (
        dict(os.environ), gc.isenabled(), gc.get_freeze_count(), random.getstate(),
        repr(np.random.get_state()),
        signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), warnings.showwarning,
        [(one.level, one.handlers[:]) for one in loggers], keras.config.dtype_policy().name,
    )

keras.config.set_dtype_policy("mixed_bfloat16")
before = state()
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    small = {"backbone": "tiny", "mksa": False, "width": 8, "views": 1, "epochs": (1, 1, 0)}
    run = api.train(sys.argv[1], sys.argv[2], fold=0, phase=2, **small)
    api.predict(run.path, records=sys.argv[1])
changed = [new for old, new in zip(before, state()) if old != new]
assert not changed, changed
assert any(one.category is api.CiffnetWarning and "trained on" in str(one.message) for one in caught)
"""


def test_the_library_changes_nothing_in_the_process_and_prints_nothing(cohort, tmp_path):
    plain = {
        name: value for name, value in os.environ.items() if not name.startswith(("TF_", "JAX_", "XLA_"))
    }
    done = python("-c", WATCHING, cohort / "records", tmp_path / "run", env=plain)
    assert done.returncode == 0, done.stderr
    assert done.stdout == "" and "Fold 0" not in done.stderr
