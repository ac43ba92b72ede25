"""No score or figure changes when rows, columns, keys or models are shuffled, or images renamed."""

import numpy as np
import pandas as pd
import pytest

from ciffnet import api


@pytest.fixture(params=["no folds", "other folds", "no patients", "ties"])
def given(given, request):
    """Each model's scores as a frame, in the cases where an order could break a tie."""
    patient = pd.factorize(given["table"]["patient_id"])[0]
    folds = {"b3": patient % 3, "b5": patient % 4, "vit": 4 - patient % 5}
    for argument in "predictions", "submission":
        for name, scores in given[argument].items():
            frame = scores.round(1 if request.param == "ties" else 9).reset_index(name="score")
            if request.param == "other folds" and argument == "predictions":
                frame["fold"] = folds[name]
            given[argument][name] = frame
    if request.param in ("no patients", "ties"):
        given |= {key: given[key].drop(columns="patient_id") for key in ("table", "test_table")}
    return given


def disguised(given, seed):
    """The same data in other orders and under other image names, and the way back to the old names."""
    rng = np.random.default_rng(seed)
    old = pd.concat([given["table"], given["test_table"]])["image_name"]
    new = dict(zip(old, (f"x{n}" for n in rng.permutation(len(old))), strict=True))

    def shuffled(frame):
        frame = frame.assign(image_name=frame["image_name"].map(new))
        return frame.iloc[rng.permutation(len(frame)), rng.permutation(frame.shape[1])]

    changed = {key: shuffled(given[key]) for key in ("table", "test_table")}
    for key, shift in ("predictions", seed), ("submission", 3 - seed):
        changed[key] = {name: shuffled(given[key][name]) for name in np.roll(list(given[key]), shift)}
    return changed, {after: before for before, after in new.items()}


def figures(entries):
    return {
        (entry["name"], key, place): number
        for entry in entries
        for key in entry.keys() - {"name", "settings"}
        for place, number in enumerate(np.atleast_1d(entry[key]))
    }


@pytest.mark.parametrize("seed", [1, 2])
def test_blend(given, blended, tmp_path, seed):
    def out_of_fold():
        return pd.read_csv(tmp_path / "out/oof.csv", index_col=0)["target"]

    before, submission = blended()
    oof = out_of_fold()
    changed, old_names = disguised(given, seed)
    after, new_submission = blended(**changed)
    assert after["weights"] == pytest.approx(before["weights"], abs=1e-9)
    assert figures(after["blends"]) == pytest.approx(figures(before["blends"]), abs=1e-9)
    assert new_submission.rename(old_names).to_dict() == pytest.approx(submission.to_dict(), abs=1e-9)
    # Images that differ in nothing but their names may change parts, and so scores, with each other.
    known = given["table"].set_index("image_name")
    for name, frame in given["predictions"].items():
        known[name] = frame.set_index("image_name")["score"]
    distinct = known.index[~known.duplicated(keep=False)]
    assert len(distinct) > 500
    assert out_of_fold().rename(old_names)[distinct].tolist() == pytest.approx(
        oof[distinct].tolist(), abs=1e-9
    )


@pytest.mark.parametrize("seed", [1, 2])
def test_compare(given, seed):
    changed, _ = disguised(given, seed)
    # Gains are over the first model, so that one keeps its place.
    reordered = {name: changed["predictions"][name] for name in ("b3", "vit", "b5")}
    before = api.compare(predictions=given["predictions"], table=given["table"])
    after = api.compare(predictions=reordered, table=changed["table"])
    assert figures(after["models"]) == pytest.approx(figures(before["models"]), abs=1e-9)
    back = np.ix_([0, 2, 1], [0, 2, 1])
    assert np.array(after["rank_correlation"])[back] == pytest.approx(np.array(before["rank_correlation"]))
