import numpy as np
import pandas as pd
import pytest
from ciffnet.data.sampling.shuffled import primaries

from ciffnet.config import Config
from ciffnet.data.sampling import CachedFeatures, PatientGroups
from ciffnet.data.siblings import BLACK, EMPTY, from_other_patients, ring


def random_table(rng, twins):
    patient = np.repeat(np.arange(25), rng.choice([1, 2, 3, 9, 11, 12, 40], 25))
    lesion = np.arange(len(patient))
    copies = rng.integers(1, len(patient), twins)
    lesion[copies] = lesion[copies - 1]
    return pd.DataFrame({"patient": patient, "lesion": lesion, "target": rng.random(len(patient)) < 0.1})


def plan(phase, table, config, rng):
    rows = np.flatnonzero(table["patient"] % 5)
    sampler = CachedFeatures if phase == 2 else PatientGroups
    return rows, sampler(rows, table.assign(record_set=0), config, True, config.shared_extractor).draw(rng)


def test_patient_groups_have_one_shape_in_every_fold():
    table = random_table(np.random.default_rng(0), 0).assign(record_set=0)
    folds = (np.flatnonzero(table["patient"] % 5 != fold) for fold in range(5))
    assert len({PatientGroups(rows, table, Config(), True, False).shape for rows in folds}) == 1


@pytest.mark.parametrize("phase", [2, 3])
@pytest.mark.parametrize("seed", range(12))
def test_each_image_is_a_primary_once_beside_its_own_patient_and_never_itself(phase, seed):
    rng, twins = np.random.default_rng(seed), 20 * (seed % 2)
    table = random_table(rng, twins)
    settings = {"batch_size": int(rng.choice([4, 16, 32])), "context": int(rng.choice([3, 10]))}
    config = Config(context_dropout=0, shared_extractor=seed % 3 == 0, **settings)
    rows, planned = plan(phase, table, config, rng)
    patient, lesion = table["patient"].to_numpy(), table["lesion"].to_numpy()
    assert len({tuple(values.shape for values in batch.values()) for batch in planned}) == 1
    assert sorted(np.concatenate([batch["primary"][batch["real"] == 1] for batch in planned])) == list(rows)
    for batch in planned:
        np.testing.assert_array_equal(batch["context_label"], table["target"][batch["context"]])
        for row, index in zip(batch["primary"], batch["index"], strict=True):
            met = batch["context"][index[index != EMPTY]]
            assert (patient[met] == patient[row]).all() and (lesion[met] != lesion[row]).all()
            assert twins or len(set(met)) == min(config.context, (patient == patient[row]).sum() - 1)


def test_context_dropout_leaves_black_images_labelled_0():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"patient": np.arange(2200) // 22, "lesion": np.arange(2200), "target": 1})
    _, planned = plan(3, table, Config(context_dropout=0.3, missing_context="black"), rng)
    rows, labels = (
        np.concatenate([b[key][b["index"]] for b in planned]) for key in ("context", "context_label")
    )
    assert (rows == BLACK).mean() == pytest.approx(0.3, abs=0.02)
    np.testing.assert_array_equal(labels, rows != BLACK)


def test_oversampling_reaches_its_share_and_keeps_every_row():
    target, config = np.arange(1000) < 20, Config(imbalance="oversample", positive_share=0.25)
    drawn = primaries(np.arange(1000), target, config, np.random.default_rng(0))
    assert target[drawn].mean() == pytest.approx(0.25, abs=0.001) and len(set(drawn)) == 1000


def test_the_ring_follows_checksums_and_passes_over_twins():
    patient, lesion = np.array([0, 0, 0, 0, 0, 1]), np.array([0, 1, 2, 2, 1, 5])
    index = ring(patient, lesion, np.array([30, 10, 20, 25, 10, 5]), 2)  # rows 1, 2, 3, 0; row 4 copies row 1
    assert index.tolist() == [[1, 2], [2, 3], [0, 1], [0, 1], [2, 3], [-1, -1]]


def test_swapped_context_is_as_large_and_never_the_patients_own():
    rng = np.random.default_rng(0)
    patient = random_table(rng, 0)["patient"].to_numpy()
    index = ring(patient, np.arange(len(patient)), rng.permutation(len(patient)), 10)
    swapped = from_other_patients(index, patient, rng.permutation(len(patient)), 0)
    np.testing.assert_array_equal(swapped == EMPTY, index == EMPTY)
    assert (patient[swapped] != patient[:, None])[swapped != EMPTY].all()
