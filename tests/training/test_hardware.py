"""The number of devices and the memory change a run's scores by rounding alone."""

import keras
import numpy as np
import pytest

from ciffnet import api
from tests.making import SMALL


def with_stochastic_depth():
    images = keras.Input((None, None, 3))
    x = keras.layers.Conv2D(8, 3, 4, use_bias=False)(keras.layers.Rescaling(1 / 255)(images))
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
