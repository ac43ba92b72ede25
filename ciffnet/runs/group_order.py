"""Putting the groups of scored images in an order that renaming the images does not change."""

import numpy as np
import pandas as pd

from tfrecords_tools.links.groups import NO_PATIENT


def in_fixed_order(rows: pd.DataFrame, scores: pd.DataFrame | None = None) -> pd.DataFrame:
    """Number the groups anew, since resamples and parts are drawn in the order of those numbers.

    Groups follow their patients' ids. An image without one has an id made from its name, so such images
    follow what is known of them instead.

    Args:
        rows: A frame as `score_files` describes it.
        scores: Other models' scores of the same rows, if `rows` has none.

    Returns:
        The rows with new numbers in `group`. The images of a group that have no patient count as one patient.
    """
    own = rows.filter(["score", "fold", "label", "age", "sex", "site"])
    known = pd.concat([scores, own], axis=1, ignore_index=True)
    lone = known[rows["patient_id"].str.startswith(NO_PATIENT)].sort_values(list(known)).index
    patients = rows["patient_id"].copy()
    patients[lone] = [f"{NO_PATIENT}{number:09}" for number in pd.factorize(rows["group"][lone])[0]]
    first = (
        pd.Series(pd.factorize(patients, sort=True)[0], rows.index).groupby(rows["group"]).transform("min")
    )
    return rows.assign(patient_id=patients, group=np.unique(first, return_inverse=True)[1])
