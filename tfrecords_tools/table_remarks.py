"""What is odd about a table that can be read all the same."""

import shlex
from collections.abc import Mapping

import pandas as pd

from tfrecords_tools._support.errors import listing
from tfrecords_tools.links.groups import id_keys
from tfrecords_tools.metadata import odd_ages


def of_rows(rows: pd.DataFrame, headings: Mapping[str, str]) -> list[str]:
    """`rows` are as in a `Table`, but with blanks for unknown patients."""
    found = [f"Warning: {fault}" for fault in odd_ages(rows["age"], headings)]
    found += [_respelt_patients(rows["patient_id"]), _divided_lesions(rows)]
    return [remark for remark in found if remark]


def of_image_types(counts: Mapping[str, int]) -> list[str]:
    if len(counts) < 2:
        return []
    types = listing(f"{name} ({count:,})" for name, count in counts.items())
    dermoscopic = [name for name in counts if name.lower().startswith("dermoscop")]
    example = dermoscopic[0] if dermoscopic else max(counts, key=counts.__getitem__)
    return [
        f"Warning: the images are of {len(counts)} types: {types}. To keep one, prepare them into another "
        f"--out with a flag such as --image-type {shlex.quote(example)}."
    ]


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
    named = rows[rows["lesion_id"] != ""]
    labels = named.groupby("lesion_id")["target"].nunique()
    if not (labels > 1).any():
        return ""
    return (
        f"Warning: these lesions have both positive and negative images: {listing(labels.index[labels > 1])}."
    )
