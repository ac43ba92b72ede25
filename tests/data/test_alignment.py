import numpy as np
import pandas as pd

from ciffnet.data.alignment import Aligned
from ciffnet.data.sources import Arrays


def test_alignment_undoes_each_sets_own_gain_and_shift_in_each_channel():
    labels = np.arange(100) % 4 == 0
    plain = np.random.default_rng(0).normal([5, -20, 100], [1, 2, 3], (100, 3)) + labels[:, None]
    sets = [plain, plain * [1.5, 0.6, 1] + [4, 0, -30], plain * [0.8, 1.9, 1.2] - 7]
    table = pd.DataFrame({"record_set": np.repeat([0, 1, 2], 100), "target": np.tile(labels, 3).astype(int)})
    rows = np.arange(len(table))
    aligned = Aligned(Arrays([(rows, np.concatenate(sets, dtype="float32")[None])]), rows, table)
    np.testing.assert_allclose(aligned.take(rows, 0 * rows), np.tile(plain, (3, 1)), atol=1e-3)
