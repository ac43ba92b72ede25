import tracemalloc

import numpy as np

from ciffnet.data.context import EMPTY, next_in_ring, ring


def test_the_ring_equals_a_plain_walk():
    rng = np.random.default_rng(0)
    for _ in range(300):
        rows, count = rng.permutation(40)[: rng.integers(1, 30)], int(rng.integers(0, 12))
        lesion, width = rng.integers(0, rng.choice([1, 2, 5, 100]), 40), min(count, len(rows) - 1)
        expected = [
            ([one for one in np.roll(rows, -place) if lesion[one] != lesion[row]] + [EMPTY] * width)[:width]
            for place, row in enumerate(rows)
        ]
        assert next_in_ring(rows, lesion, count).tolist() == expected


def test_memory_is_linear_where_most_of_a_large_patient_is_one_lesion():
    rows = np.arange(100_000)
    tracemalloc.start()
    index = ring(np.zeros_like(rows), np.maximum(rows, 99_996), rows, 10)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1000 * len(rows)
    assert (index[:99_997] == [99_997, 99_998, 99_999] + [EMPTY] * 7).all()
    assert index[-1].tolist() == list(range(10))
