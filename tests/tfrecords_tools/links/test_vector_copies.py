import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from ciffnet import api
from tests.making import odd_vectors
from tfrecords_tools.links import vector_copies

RNG = np.random.default_rng(0)


def copies_between(known, new):
    return vector_copies.copies_between(vector_copies.telling_columns(pd.DataFrame(known)), pd.DataFrame(new))


@pytest.mark.parametrize("dimensions", [4, 16, 300])
@pytest.mark.parametrize(
    "saved", [np.float32, np.float16, lambda x: x.round(3)], ids=["exact", "half", "text"]
)
def test_copies_are_found_after_rounding_and_nothing_else(dimensions, saved):
    vectors = np.random.default_rng(dimensions).normal(size=(600, dimensions))
    if dimensions > 100:
        vectors = np.maximum(vectors, 0)  # as a ReLU leaves them
    found = copies_between(vectors[:400].astype("float32"), saved(vectors[350:]).astype("float32"))
    assert found.tolist() == [[350 + n, n] for n in range(50)]


def one_score_in_three_forms(rows):
    logit = RNG.normal(size=rows).round(3)
    return np.column_stack([logit, expit(logit), logit**3])


@pytest.mark.parametrize(
    "vectors",
    [
        RNG.integers(0, 3, (60, 5)),
        RNG.integers(0, 10, (2000, 4)),
        RNG.normal(size=(2000, 1)).round(3),
        one_score_in_three_forms(1000),
        RNG.normal(size=(8, 50))[RNG.choice(8, 200, p=[0.02, *[0.14] * 7])],
        np.vstack([RNG.normal(size=(50, 20)), np.zeros((4, 20))])[RNG.permutation(54)],
    ],
    ids=["grades", "many grades", "one score", "one score thrice", "a code for each site", "failed images"],
)
def test_vectors_with_too_little_detail_are_equal_without_being_copies(vectors):
    vectors = vectors.astype("float32")
    digests = np.array([row.tobytes().hex() for row in vectors])
    assert len(set(digests)) < len(digests)
    assert not len(vector_copies.copies_among(pd.DataFrame(vectors)))
    assert not len(copies_between(vectors[::2], vectors[1::2]))


@pytest.mark.parametrize("dimensions", [2, 3, 4, 6])
def test_independent_rows_are_seldom_linked_whatever_their_offset(dimensions):
    sets = np.random.default_rng(dimensions).normal(100, 1, (40, 500, dimensions))
    assert sum(len(vector_copies.copies_among(pd.DataFrame(one))) > 0 for one in sets) <= 2


@pytest.mark.parametrize("kind", ["features", "table"])
def test_rows_that_were_copied_several_times_and_rounded_share_a_fold(tmp_path, kind):
    values = RNG.normal(50, 2, (100, 10))
    copies = np.vstack([values, values, values.astype("float16"), values.round(2), values])
    table = pd.DataFrame({"image_name": [f"row_{n}" for n in range(500)], "target": np.arange(500) % 2})
    if kind == "features":
        records = api.prepare(features=copies, table=table, out=tmp_path / "out")
    else:
        records = api.prepare(
            table=table.join(pd.DataFrame(copies).add_prefix("x")), keep="x*", out=tmp_path / "out"
        )
    rows = records.rows.iloc[records.in_table_order()]
    assert (
        rows["group"].nunique() == 100 and np.ptp(rows["fold"].to_numpy().reshape(5, 100), axis=0).max() == 0
    )


def test_more_kept_columns_are_not_added_to_records_in_which_they_show_copies(tmp_path):
    values = np.tile(RNG.normal(size=(100, 10)), (2, 1))
    table = (
        pd.DataFrame(values).add_prefix("x").assign(grade=np.arange(200) % 2, target=np.arange(200) // 50 % 2)
    )
    table["image_name"] = [f"row_{n}" for n in range(200)]
    table.to_csv(path := tmp_path / "table.csv", index=False)
    api.prepare(table=path, keep="grade", out=tmp_path / "out")
    with pytest.raises(api.InputError, match="already exists"):
        api.prepare(table=path, keep=["grade", "x*"], out=tmp_path / "out")


def test_copies_in_one_set_share_a_fold_and_may_not_have_opposite_labels(tmp_path):
    table, vectors = odd_vectors(30, 8)
    again = table.assign(image_name="again_" + table["image_name"], patient_id=table["patient_id"] + 100)[:60]
    both, stacked = pd.concat([table, again], ignore_index=True), np.vstack([vectors, vectors[:60]])
    rows = api.prepare(features=stacked, table=both, out=tmp_path / "records").rows.set_index("image_name")
    assert rows["fold"][again["image_name"]].tolist() == rows["fold"][table["image_name"][:60]].tolist()
    both.loc[len(table), "target"] ^= 1
    with pytest.raises(api.InputError, match="(?s)(?=.*again_SYNTHETIC_0)(?=.*[^_]SYNTHETIC_0)"):
        api.prepare(features=stacked, table=both, out=tmp_path / "opposite")
