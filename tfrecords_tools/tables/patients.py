"""The checks of a table's patient and lesion ids."""

from collections.abc import Mapping

import pandas as pd

from tfrecords_tools import limits
from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools.labels import UNLABELLED
from tfrecords_tools.links.groups import NO_PATIENT, id_keys
from tfrecords_tools.tables import metadata

_MOST_YEARS = 30  # between one patient's ages. In ISIC 2020 they span up to 25.
_PLACEHOLDERS = r"(?i)\W+|unk|unkn|anon|anonymous|anonymi[sz]ed|missing|not[ _]?(known|available|recorded)"


def require_real_patients(rows: pd.DataFrame) -> None:
    """Refuse by name any patient who has two sexes, ages decades apart or a placeholder for an id.

    Such an id stands for unknown patients, or is a number that two clinics both use. Its lesions would be
    each other's context, and would count as one patient in every fold and interval.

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


def with_patients(rows: pd.DataFrame) -> pd.DataFrame:
    """Make each image without a patient a patient of its own, and check patients' sizes."""
    patients = rows["patient_id"].mask(rows["patient_id"] == "", NO_PATIENT + rows["image_name"])
    sizes = patients.value_counts()
    if sizes.iloc[0] > limits.LESIONS_PER_PATIENT:
        raise InputError(
            f"Patient {sizes.index[0]!r} has {sizes.iloc[0]} images, over the limit of "
            f"{limits.LESIONS_PER_PATIENT}. If that id stands for 'unknown', leave it blank."
        )
    return rows.assign(patient_id=patients)


def remarks_on(rows: pd.DataFrame, headings: Mapping[str, str]) -> list[str]:
    """Say what is odd about rows that can be read all the same.

    Args:
        rows: As in a `Table`, but with blanks for unknown patients.
        headings: What the table calls age, sex and site.

    Returns:
        A sentence on each oddity.
    """
    found = [f"Warning: {fault}" for fault in metadata.odd_ages(rows["age"], headings)]
    found += [_respelt_patients(rows["patient_id"]), _divided_lesions(rows)]
    return [remark for remark in found if remark]


def _respelt_patients(patients: pd.Series) -> str:
    ids = pd.Series(sorted(patients.unique()), dtype=str)
    plain = id_keys(ids)
    alike = plain.duplicated(keep=False)
    if not alike.any():
        return ""
    pairs = listing(" and ".join(same) for _, same in ids[alike].groupby(plain[alike]))
    return (
        f"These ids differ only in spelling, so they share a fold and count as one in intervals: {pairs}. If "
        "they are one patient, spell them alike, so that their lesions are each other's context."
    )


def _divided_lesions(rows: pd.DataFrame) -> str:
    named = rows[(rows["lesion_id"] != "") & (rows["target"] != UNLABELLED)]
    labels = named.groupby("lesion_id")["target"].nunique()
    if not (labels > 1).any():
        return ""
    return (
        f"Warning: these lesions have both positive and negative images: {listing(labels.index[labels > 1])}."
    )
