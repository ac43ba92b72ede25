"""Choosing an engine, and what is said of one that cannot run, before anything is written."""

import json

import pytest

from tests.making import ENGINE, WITHOUT_TENSORFLOW, environment_of, python

pytestmark = pytest.mark.skipif(
    ENGINE != "jax", reason="These start processes of their own, so once is enough."
)
WORKERS = {"cluster": {"worker": ["127.0.0.1:1", "127.0.0.1:2"]}, "task": {"type": "worker", "index": 0}}


@pytest.mark.parametrize(
    ("variables", "hint"),
    [
        ({"KERAS_BACKEND": "torch"}, "KERAS_BACKEND"),
        ({"KERAS_BACKEND": "tensorflow"}, "pip install tensorflow"),
        ({"JAX_PLATFORMS": "cuda"}, "JAX_PLATFORMS=cpu"),
        ({"TF_CONFIG": json.dumps(WORKERS)}, "--fold"),
    ],
)
def test_an_engine_or_device_that_cannot_run_is_refused_with_a_hint(cohort, tmp_path, variables, hint):
    command = ["-m", "ciffnet.train", "--records", cohort / "records", "--run", tmp_path / "run"]
    done = python(*command, "--backbone", "tiny", env=environment_of("jax") | variables)
    assert done.returncode == 2 and hint in done.stderr and "Traceback" not in done.stderr, done.stderr
    assert not list(tmp_path.iterdir())


def test_a_missing_jax_names_its_extra():
    script = "import sys; sys.modules['jax'] = None; from ciffnet import backend; backend.load()"
    assert "pip install '.[jax]'" in python("-c", script).stderr


@pytest.mark.parametrize(
    "script",
    [
        "from ciffnet import backend; backend.load()",
        "import sys; sys.modules['tensorflow'] = None; import ciffnet.models",
    ],
)
def test_where_tensorflow_is_absent_the_engine_is_jax(script):
    environment = environment_of("jax") | {"PYTHONPATH": str(WITHOUT_TENSORFLOW)}
    del environment["KERAS_BACKEND"]
    done = python("-c", f"{script}; import keras; print(keras.config.backend())", env=environment)
    assert done.stdout == "jax\n", done.stderr
