"""No row is predicted from its own part."""

import numpy as np
import pandas as pd

from ciffnet.evaluation.cross_fitting import can_cross_fit, cross_predict, parts


def test_each_row_is_predicted_from_all_the_other_parts_and_never_its_own():
    values = np.array([1, 10, 100, 1000, 10_000])
    part = np.array([7, 2, 7, 4, 2])
    predicted = cross_predict(lambda training, held_out: values[training].sum() + values[held_out] / 2, part)
    assert predicted.tolist() == [11_010.5, 1106, 11_060, 10_611, 6101]


def test_a_class_must_be_in_two_parts():
    part = np.array([0, 0, 0, 1, 1, 1])
    assert can_cross_fit(np.array([1, 0, 0, 1, 0, 0]), part)
    assert not can_cross_fit(np.array([1, 1, 0, 0, 0, 0]), part)


def test_folds_serve_as_parts_only_if_they_keep_patients_whole():
    rows = pd.DataFrame({"patient_id": np.arange(60) // 2, "label": np.arange(60) % 2})
    whole = rows["patient_id"] % 3
    assert parts(rows.assign(fold=whole)).tolist() == whole.tolist()
    for unusable in rows, rows.assign(fold=0), rows.assign(fold=rows["label"]):
        part = pd.Series(parts(unusable))
        assert part.nunique() == 5 and part.groupby(rows["patient_id"]).nunique().max() == 1
