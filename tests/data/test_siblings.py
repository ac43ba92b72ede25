"""The siblings that a lesion is scored beside, against a plain loop."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from ciffnet import api
from ciffnet.config import Config
from ciffnet.data.loading import source_of
from ciffnet.data.siblings import EMPTY, Siblings
from ciffnet.data.synthetic import generate


def random_cases(seed, count=100):
    """Yield a few patients and a limit. Some lesions have several images, and some of those are copies."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        size = int(rng.integers(1, 50))
        patient = rng.integers(0, 3, size)
        lesion = 1000 * patient + rng.integers(0, rng.choice([1, 3, 10, 1000]), size)
        keys = rng.permutation(size)
        for row in rng.integers(0, size, rng.choice([0, 5])):
            keys[row] = keys[rng.choice(np.flatnonzero(lesion == lesion[row]))]
        yield Siblings(patient, lesion, keys, np.zeros((size, 0)), True), int(rng.integers(1, 20))


def chosen_keys(siblings, limit):
    return [siblings.keys[own[own != EMPTY]].tolist() for own in siblings.index(limit)]


def only(siblings, rows):
    return replace(
        siblings,
        **{name: getattr(siblings, name)[rows] for name in ("patient", "lesion", "keys", "metadata")},
    )


def test_a_lesion_gets_all_its_siblings_up_to_the_limit_and_an_even_sample_beyond_it():
    beyond = 0
    for siblings, limit in random_cases(0):
        images = list(zip(siblings.patient, siblings.lesion, siblings.keys, strict=True))
        for (patient, lesion, _), found in zip(images, chosen_keys(siblings, limit), strict=True):
            expected = sorted({key for owner, shown, key in images if owner == patient and shown != lesion})
            if len(expected) > limit:
                expected = [expected[int((n + 0.5) * len(expected) / limit)] for n in range(limit)]
                assert len(set(found)) == limit
                beyond += 1
            assert found == expected
    assert beyond > 300


@pytest.mark.parametrize("merge_copies", [False, True])
def test_no_sibling_is_of_the_same_lesion_or_another_patient_even_where_keys_are_shared(merge_copies):
    for siblings, limit in random_cases(1):
        siblings = replace(siblings, keys=siblings.keys % 7, merge_copies=merge_copies)
        for row, index in enumerate(siblings.index(limit)):
            met = index[index != EMPTY]
            allowed = (siblings.patient == siblings.patient[row]) & (siblings.lesion != siblings.lesion[row])
            assert allowed[met].all() and len(set(met)) == len(met)
            assert merge_copies or len(met) == min(allowed.sum(), limit)


@pytest.mark.parametrize("merge_copies", [False, True])
def test_the_choice_depends_on_neither_row_order_nor_numbering_nor_other_patients(merge_copies):
    rng = np.random.default_rng(2)
    for siblings, limit in random_cases(2):
        siblings = replace(siblings, merge_copies=merge_copies)
        expected, order = chosen_keys(siblings, limit), rng.permutation(len(siblings.keys))
        renumbered = replace(siblings, patient=9 - siblings.patient, lesion=9999 - siblings.lesion)
        for rows in order, np.flatnonzero(siblings.patient == siblings.patient[0]):
            assert chosen_keys(only(renumbered, rows), limit) == [expected[row] for row in rows]


def test_further_copies_of_an_image_change_nothing():
    rng = np.random.default_rng(3)
    for siblings, limit in random_cases(3):
        size, expected = len(siblings.keys), chosen_keys(siblings, limit)
        rows = np.append(np.arange(size), rng.integers(0, size, 10))
        assert chosen_keys(only(siblings, rows), limit) == [expected[row] for row in rows]


def test_a_copy_that_is_listed_as_another_lesion_counts_once_and_is_no_sibling_of_its_original():
    keys = np.array([10, 10, 20, 30, 30])
    siblings = Siblings(np.zeros(5, int), np.array([0, 1, 2, 3, 4]), keys, np.zeros((5, 0)), True)
    assert chosen_keys(siblings, 9) == [[20, 30], [20, 30], [10, 30], [10, 20], [10, 20]]


@pytest.mark.parametrize("size", [2, 5, 11, 31, 211])
def test_a_patient_whose_vectors_are_often_equal_is_sampled_fairly(size):
    grade = np.arange(size) % 2
    index = Siblings(0 * grade, np.arange(size), grade, np.zeros((size, 0)), False).index(10)
    for row, siblings in enumerate(index):
        assert len(set(siblings) - {row, EMPTY}) == min(size - 1, 10)
        assert abs(grade[siblings].sum() - len(siblings) / 2) <= 1
    assert len({tuple(grade[siblings]) for siblings in index[grade == 0]}) == 1


def test_equal_vectors_are_put_in_order_by_their_metadata():
    age, zeros = np.random.default_rng(0).permutation(21), np.zeros(21, int)
    index = Siblings(zeros, np.arange(21), zeros, age[:, None], False).index(4)
    assert age[index[age.argmax()]].tolist() == [2, 7, 12, 17]


def test_memory_is_linear_where_most_of_a_large_patient_is_one_lesion():
    rows = np.arange(100_000)
    tracemalloc.start()
    index = Siblings(0 * rows, np.maximum(rows, 99_996), rows, np.zeros((len(rows), 0)), True).index(10)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1000 * len(rows)
    assert (index[:99_997] == [99_997, 99_998, 99_999] + [EMPTY] * 7).all() and len(set(index[-1])) == 10


def test_swapped_context_is_as_large_and_never_the_patients_own():
    for siblings, limit in random_cases(4):
        patient, controls = siblings.patient, siblings.controls(limit, 0)
        swapped = controls["swapped"]
        assert (controls["masked"] == EMPTY).all()
        assert (patient[swapped] != patient[:, None])[swapped != EMPTY].all()
        if len(set(patient)) > 1:
            np.testing.assert_array_equal(swapped == EMPTY, siblings.index(limit) == EMPTY)


def shares_kept(images, table, folder, size, limits):
    """Return, for each limit, the share of siblings that stay when the images are saved again as JPEG."""
    (folder / "again").mkdir()
    for name in table["image_name"]:
        with Image.open(images / f"{name}.jpg") as image:
            image.save(folder / "again" / f"{name}.jpg", quality=90)
    both, keys = [], []
    for number, place in enumerate([images, folder / "again"]):
        records = api.prepare(place, table, folder / f"records{number}", size=size, folds=1)
        rows, names = np.arange(len(records)), records.rows["image_name"].to_numpy()
        siblings = source_of([records], Config()).siblings(records.rows, np.zeros((len(rows), 0)), rows)
        keys.append(set(siblings.keys))
        both.append(
            [
                {(names[row], names[one]) for row in rows for one in index[row] if one != EMPTY}
                for index in map(siblings.index, limits)
            ]
        )
    assert not keys[0] & keys[1]
    return [len(before & after) / len(before) for before, after in zip(*both, strict=True)]


def test_saving_the_images_again_changes_no_sibling_under_the_limit_and_few_beyond_it(tmp_path):
    table = pd.read_csv(generate(tmp_path, 16, size=64))[["image_name", "target"]]
    table["patient_id"] = np.arange(len(table)) // 50
    under, beyond = shares_kept(tmp_path / "images", table, tmp_path, 64, (49, 32))
    assert under == 1 and beyond > 0.9


def test_saving_real_images_again_changes_even_fewer(sample_data, tmp_path):
    table = pd.read_csv(sample_data / "isic2020/cohort.csv")
    table = table[table.groupby("patient_id")["image_name"].transform("size") > 33]
    table = table[table["patient_id"].isin(table["patient_id"].unique()[:3])]
    under, beyond = shares_kept(sample_data / "isic2020/images", table, tmp_path, 224, (200, 32))
    assert under == 1 and beyond > 0.97
