"""The number of devices and the memory change a run's scores by rounding alone."""

import keras
import numpy as np
import pytest

from ciffnet import api
from ciffnet.backend import memory
from tests.making import SMALL


def with_stochastic_depth():
    images = keras.Input((None, None, 3))
    x = keras.layers.Conv2D(8, 3, 4, use_bias=False)(images / 255)
    x = keras.layers.ReLU()(keras.layers.BatchNormalization(momentum=0.5)(x))
    branch = keras.layers.Dropout(0.3, noise_shape=(None, 1, 1, 1))(keras.layers.Conv2D(8, 1)(x))
    return keras.Model(images, x + branch)


@pytest.mark.parametrize("xla", [False, True])
def test_two_replicas_train_as_one_with_batch_norm_dropout_and_mixup(cohort, tmp_path, xla):
    keras.utils.set_random_seed(0)
    settings = SMALL | {"backbone": with_stochastic_depth(), "dropout": 0.3, "mixup": 0.4, "xla": xla}
    settings |= {
        "fold": 0,
        "phase": 1 if xla else 3,
        "epochs": (3, 1, 1),
        "learning_rates": (1e-2, 1e-3, 1e-3),
    }
    one, two = (api.train(cohort / "records", tmp_path / str(n), cpu_replicas=n, **settings) for n in (1, 2))
    assert two.summary(0, 1)["replicas"] == 2
    for phase in range(1, settings["phase"] + 1):
        np.testing.assert_allclose(
            one.predictions(phase)["target"], two.predictions(phase)["target"], atol=1e-3
        )


def test_a_batch_that_would_be_padded_for_batch_norm_is_refused(cohort, tmp_path):
    with pytest.raises(api.InputError, match="multiple of the 2 devices"):
        api.train(cohort / "records", tmp_path / "run", fold=0, cpu_replicas=2, batch_size=9, **SMALL)


def test_the_smallest_step_gives_the_scores_of_the_plain_one(cohort, tmp_path, monkeypatch):
    keras.utils.set_random_seed(0)
    settings = SMALL | {"backbone": with_stochastic_depth(), "probe": True, "fold": 0, "phase": 1}
    settings |= {"epochs": (2, 0, 0), "learning_rates": (1e-2,) * 3, "batch_size": 8}
    plain = api.train(cohort / "records", tmp_path / "plain", **settings)
    # Only one image at a time fits.
    monkeypatch.setattr(memory.Footprint, "peak_gb", lambda self, size, plan: 9 - plan.chunks)
    small = api.train(cohort / "records", tmp_path / "small", memory_gb=1, **settings)
    assert "8 chunks" in small.summary(0, 1)["memory_plan"] and plain.summary(0, 1)["chosen_epoch"] == 2
    np.testing.assert_allclose(small.predictions(1)["target"], plain.predictions(1)["target"], atol=1e-3)
