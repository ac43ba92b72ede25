import tracemalloc

import numpy as np
import pytest

from ciffnet.data.siblings import EMPTY, next_in_ring, ring, ring_of_vectors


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


def test_equal_vectors_each_look_on_from_the_first_of_them():
    rng = np.random.default_rng(0)
    for _ in range(200):
        size, count = rng.integers(2, 15), int(rng.integers(1, 8))
        lesion, checksum, age = rng.integers(0, 30, size), rng.integers(0, 6, size), rng.permutation(size)
        order, width = sorted(range(size), key=lambda row: (checksum[row], age[row])), min(count, size - 1)
        walks = [np.roll(order, -(checksum < checksum[row]).sum()) for row in range(size)]
        expected = [
            ([one for one in walk if lesion[one] != lesion[row]] + [EMPTY] * width)[:width]
            for row, walk in enumerate(walks)
        ]
        assert ring_of_vectors(np.zeros(size, int), lesion, checksum, age, count).tolist() == expected


@pytest.mark.parametrize("size", [2, 5, 11, 31, 211])
def test_striding_gives_a_fair_sample_of_a_patient_whose_vectors_are_often_equal(size):
    grade, zeros = np.arange(size) % 2, np.zeros(size, int)
    index = ring_of_vectors(zeros, np.arange(size), grade, zeros, 10, striding=True)
    for row, siblings in enumerate(index):
        assert len(set(siblings) - {row, -1}) == min(size - 1, 10)
        assert abs(grade[siblings].sum() - len(siblings) / 2) <= 1
    assert len({tuple(grade[siblings]) for siblings in index[grade == 0]}) == 1
