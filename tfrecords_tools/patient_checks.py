"""Refusing a patient id that cannot stand for one person.

Such an id is a placeholder for unknown patients, or a number that two clinics both use. Its lesions would be
each other's context, and would count as one patient in every fold and interval.
"""

import pandas as pd

from tfrecords_tools import metadata
from tfrecords_tools._support.errors import InputError, listing

_MOST_YEARS = 30  # between one patient's ages. In ISIC 2020 they span up to 25.
_PLACEHOLDERS = r"(?i)\W+|unk|unkn|anon|anonymous|anonymi[sz]ed|missing|not[ _]?(known|available|recorded)"


def require_real_patients(rows: pd.DataFrame) -> None:
    """Refuse by name any patient who has two sexes, ages decades apart or a placeholder for an id.

    Args:
        rows: A table's `patient_id`, which is blank where it is unknown, with `sex` and `age`.
    """
    rows = rows[rows["patient_id"] != ""]
    patients = rows["patient_id"]
    sexes = metadata.category_of(rows["sex"], "sex").groupby(patients).nunique()
    ages = rows["age"].where(rows["age"].between(0, metadata.OLDEST)).groupby(patients).agg(["min", "max"])
    faults = dict.fromkeys(sexes.index[sexes.index.astype(str).str.fullmatch(_PLACEHOLDERS)], "is no id")
    for patient, youngest, oldest in ages[ages["max"] - ages["min"] >= _MOST_YEARS].itertuples():
        faults[patient] = f"has ages from {youngest:g} to {oldest:g}"
    faults |= dict.fromkeys(sexes.index[sexes > 1], "is both male and female")
    if faults:
        named = listing((f"{patient!r} {fault}" for patient, fault in sorted(faults.items())), 20, "; ")
        raise InputError(
            f"These patients cannot each be one person: {named}. Leave an id blank if it stands for unknown "
            "patients. If several clinics each number their own, put the clinic's name before the number."
        )
