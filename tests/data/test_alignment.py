import numpy as np
import pandas as pd
import pytest

from ciffnet.config import Config
from ciffnet.data.alignment import Aligned, record_set_weights
from ciffnet.data.loading import Arrays
from ciffnet.data.sampling import class_weights


def test_alignment_undoes_each_sets_own_gain_and_shift_in_each_channel():
    labels = np.arange(100) % 4 == 0
    plain = np.random.default_rng(0).normal([5, -20, 100], [1, 2, 3], (100, 3)) + labels[:, None]
    sets = [plain, plain * [1.5, 0.6, 1] + [4, 0, -30], plain * [0.8, 1.9, 1.2] - 7]
    table = pd.DataFrame({"record_set": np.repeat([0, 1, 2], 100), "target": np.tile(labels, 3).astype(int)})
    rows = np.arange(len(table))
    aligned = Aligned(Arrays([(rows, np.concatenate(sets, dtype="float32")[None])]), rows, table)
    np.testing.assert_allclose(aligned.take(rows, 0 * rows), np.tile(plain, (3, 1)), atol=1e-3)


@pytest.mark.parametrize("settings", [{"align_sources": True}, {"extra_weights": (3.0,)}])
@pytest.mark.parametrize("extra", [[1] * 400, [0] * 400, [0, 1] * 200])
def test_positives_get_the_share_that_was_asked_for_whatever_the_extra_set_holds(settings, extra):
    labels = np.array([1] * 20 + [0] * 980 + extra)
    table = pd.DataFrame({"record_set": np.arange(len(labels)) // 1000, "target": labels})
    config = Config(imbalance="weights", positive_share=0.3, **settings)
    weights = record_set_weights(table.index, table, config) * np.take(class_weights(labels, config), labels)
    assert weights[labels == 1].sum() / weights.sum() == pytest.approx(0.3)
