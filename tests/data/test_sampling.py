import tracemalloc

import numpy as np
import pandas as pd
import pytest

from ciffnet.config import Config
from ciffnet.data.sampling import CachedFeatures, PatientGroups, SingleImages
from ciffnet.data.siblings import BLACK, EMPTY


def random_table(rng, twins):
    patient = np.repeat(np.arange(25), rng.choice([1, 2, 3, 9, 11, 12, 40], 25))
    lesion = np.arange(len(patient))
    copies = rng.integers(1, len(patient), twins)
    lesion[copies] = lesion[copies - 1]
    return pd.DataFrame({"patient": patient, "lesion": lesion, "target": rng.random(len(patient)) < 0.1})


def plan(phase, table, config, rng):
    rows = np.flatnonzero(table["patient"] % 5)
    sampler = CachedFeatures if phase == 2 else PatientGroups
    return rows, sampler(rows, table.assign(record_set=0), config, True, config.shared_extractor).epoch(rng)


def primaries(batches):
    return np.concatenate([batch["primary"][batch["sample_weight"] == 1] for batch in batches])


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
    config = Config(imbalance="none", context_dropout=0, shared_extractor=seed % 3 == 0, **settings)
    rows, planned = plan(phase, table, config, rng)
    patient, lesion = table["patient"].to_numpy(), table["lesion"].to_numpy()
    assert len({tuple(values.shape for values in batch.values()) for batch in planned}) == 1
    assert sorted(primaries(planned)) == list(rows)
    for batch in planned:
        np.testing.assert_array_equal(batch["context_label"], table["target"][batch["context"]])
        for row, index in zip(batch["primary"], batch["index"], strict=True):
            met = batch["context"][index[index != EMPTY]]
            assert (patient[met] == patient[row]).all() and (lesion[met] != lesion[row]).all()
            assert twins or len(set(met)) == min(config.context, (patient == patient[row]).sum() - 1)


@pytest.mark.parametrize("imbalance", ["auto", "weights"])
def test_phase_2_draws_rare_positives_more_often_and_the_loss_makes_up_for_it(imbalance):
    rows = np.arange(20_000)
    table = pd.DataFrame({"patient": rows // 10, "lesion": rows, "target": (rows % 1000 == 0).astype(int)})
    sampler = CachedFeatures(rows, table, Config(imbalance=imbalance))
    first, second = (sampler.epoch(np.random.default_rng(seed)) for seed in (0, 1))
    labels, batch = table["target"].to_numpy()[primaries(first)], sampler.with_values(first[0])
    assert labels.mean() == pytest.approx(0.1) and set(rows[::1000]) <= set(primaries(first))
    assert len(set(primaries(first)) & set(primaries(second))) < 200
    weights = batch["class_weights"][labels]
    # The best constant logit under this loss is that of the prevalence or, with weights, of a half.
    best = np.log(weights[labels == 1].sum() / weights[labels == 0].sum()) - batch["logit_offset"]
    np.testing.assert_allclose(best, np.log(1 / 999) if imbalance == "auto" else 0, atol=1e-4)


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
    drawn = primaries(
        SingleImages(np.arange(1000), pd.DataFrame({"target": target}), config).epoch(
            np.random.default_rng(0)
        )
    )
    assert target[drawn].mean() == pytest.approx(0.25, abs=0.001) and len(set(drawn)) == 1000


def cached_siblings(table, rows, context, rng, batch_size=16):
    """Return each row's siblings in one epoch of phase 2."""
    config = Config(context=context, context_dropout=0, batch_size=batch_size)
    return {
        row: batch["context"][index[index != EMPTY]].tolist()
        for batch in CachedFeatures(rows, table, config, True).epoch(rng)
        for row, index in zip(batch["primary"].tolist(), batch["index"], strict=True)
    }


class Unshuffled(np.random.Generator):
    def permutation(self, rows):
        return rows


def test_in_phase_2_an_image_gets_the_next_images_of_its_patients_other_lesions():
    rng = np.random.default_rng(0)
    for _ in range(200):
        patient = rng.integers(0, 2, 40)
        lesion = 100 * patient + rng.integers(0, rng.choice([1, 2, 5, 100]), 40)
        table = pd.DataFrame({"patient": patient, "lesion": lesion, "target": 0})
        rows, context = rng.permutation(40)[: rng.integers(1, 40)], int(rng.integers(1, 12))
        expected = {}
        for place, row in enumerate(rows):
            own = [one for one in np.roll(rows, -place) if patient[one] == patient[row]]
            expected[row] = [one for one in own if lesion[one] != lesion[row]][:context]
        assert cached_siblings(table, rows, context, Unshuffled(rng.bit_generator)) == expected


def test_in_phase_2_an_image_meets_every_image_of_the_other_lesions_over_the_epochs():
    lesion, rng = np.array([0, 0, 0, 1, 1, 2, 3, 4]), np.random.default_rng(0)
    table = pd.DataFrame({"patient": 0, "lesion": lesion, "target": 0})
    epochs = [cached_siblings(table, np.arange(8), 2, rng) for _ in range(40)]
    for row in range(8):
        assert {one for epoch in epochs for one in epoch[row]} == set(np.flatnonzero(lesion != lesion[row]))


def test_phase_2s_memory_is_linear_where_most_of_a_large_patient_is_one_lesion():
    rows = np.arange(20_000)
    table = pd.DataFrame({"patient": 0, "lesion": np.maximum(rows, 19_996), "target": 0})
    tracemalloc.start()
    found = cached_siblings(table, rows, 10, np.random.default_rng(0), batch_size=1000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1000 * len(rows)
    assert sorted(found[0]) == [19_997, 19_998, 19_999] and len(set(found[19_999])) == 10
