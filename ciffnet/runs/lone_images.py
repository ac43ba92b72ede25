"""Images for which the table named no patient, so that each is a patient of its own."""

import pandas as pd


def has_no_patient(rows: pd.DataFrame) -> pd.Series:
    return rows["patient_id"].str.startswith("image:")


def numbered(rows: pd.DataFrame, scores: pd.DataFrame | None = None) -> pd.DataFrame:
    """Number their patients by what is known of them, with any other models' `scores`, and not by name.

    Resamples and parts are drawn in the order of the patients' ids, so renaming images would change them.
    """
    own = rows.filter(["score", "fold", "label", "age", "sex", "site"])
    known = pd.concat([scores, own], axis=1, ignore_index=True)
    lone = known[has_no_patient(rows)].sort_values(list(known)).index
    patients = rows["patient_id"].copy()
    patients[lone] = [f"image:{number:09}" for number in range(len(lone))]
    return rows.assign(patient_id=patients)
