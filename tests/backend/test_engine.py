"""What an engine promises of a compiled forward pass."""

import keras
import numpy as np
import pytest

from ciffnet import backend
from ciffnet.config import Config
from ciffnet.data.loading import Images
from ciffnet.inference.predictor import Predictor
from tfrecords_tools.records import Records


@pytest.mark.parametrize("between_waits", [1, 4])
def test_two_replicas_read_each_row_once_and_in_order(cohort, monkeypatch, between_waits):
    engine, config = backend.start(2), Config(size=24, colour_jitter=0.2, coarse_dropout=0.1, batch_size=5)
    monkeypatch.setattr(engine, "batches_between_waits", between_waits)
    images, rows = Images([Records(cohort / "records")], config), np.arange(33)
    predictor = Predictor(engine, config)
    same = predictor.compiled("same", {}, lambda inputs: inputs)
    found = np.concatenate(list(predictor.stream(same, images, rows, 3 * rows, "")))
    np.testing.assert_allclose(found, images.take(rows, 3 * rows), atol=1e-2)


def test_a_pass_cannot_read_a_variable_that_it_was_not_given():
    engine, stray = backend.start(), keras.Variable(2.0, name="stray")
    scaled = Predictor(engine, Config()).compiled("scaled", {}, lambda batch: batch["x"] * stray.value)
    with pytest.raises(LookupError, match="stray"):
        scaled(engine.put({"x": np.ones(2, "float32")}, {}))
