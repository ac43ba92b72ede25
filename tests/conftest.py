"""With KERAS_BACKEND=jax the tests run on the JAX engine, and TensorFlow cannot be imported."""

import atexit
import gc
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import wrapt

from ciffnet import api
from ciffnet.backend import process
from tests.making import ENGINE, SMALL, WITHOUT_TENSORFLOW, make_records
from tfrecords_tools._support.terminal import showing_messages

os.environ["JAX_NUM_CPU_DEVICES"] = "2"
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # Models this small take longer to compile than to run.
os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="compiled-steps-")
atexit.register(shutil.rmtree, os.environ["JAX_COMPILATION_CACHE_DIR"], ignore_errors=True)
process.take_over()  # The tests run as fast as the commands do.
if ENGINE == "jax":
    sys.modules["tensorflow"] = None
    os.environ["PYTHONPATH"] = str(WITHOUT_TENSORFLOW)
else:

    @wrapt.when_imported("tensorflow")
    def two_logical_cpus(tf):
        gc.freeze()  # As in `backend.load`, which test modules that import Keras come before.
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


@pytest.fixture(autouse=True)
def messages_on_stderr():
    """Tests read the log and the warnings from `capsys`, as a user of the commands sees them."""
    with showing_messages():
        yield


@pytest.fixture(scope="session")
def cohort(tmp_path_factory):
    """A folder with `images`, `table.csv` and two-fold `records` of 24 generated patients."""
    folder = tmp_path_factory.mktemp("cohort")
    make_records(folder, 24)
    return folder


@pytest.fixture(scope="session")
def trained(cohort, tmp_path_factory):
    """A run whose fold 0 has all three phases, and fold 1 the first two. Copy it before changing it."""
    path = tmp_path_factory.mktemp("trained") / "run"
    api.train(cohort / "records", path, fold=0, epochs=(2, 2, 2), learning_rates=(1e-3, 1e-2, 1e-3), **SMALL)
    return api.train(run=path, fold=1, phase=2)


@pytest.fixture(scope="session")
def sample_data():
    if not os.environ.get("CIFFNET_SAMPLE_DATA"):
        pytest.skip("CIFFNET_SAMPLE_DATA is not set")
    return Path(os.environ["CIFFNET_SAMPLE_DATA"])
