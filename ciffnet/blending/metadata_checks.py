"""The metadata that a blend learns from, and a test table held against it."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from tfrecords_tools import label_guard, metadata
from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools.links.groups import NO_PATIENT
from tfrecords_tools.profile import Profile

_BLANKS = {"age": np.nan, "sex": "", "site": ""}


def about_training(rows: pd.DataFrame, where: str, headings: Mapping[str, str]) -> list[str]:
    """Warnings about what the blend cannot use or should not. A column that is the label is refused."""
    if not _known(rows):
        return []
    leaks, suspects = label_guard.examine_metadata(rows, rows["label"], headings)
    if leaks:
        raise InputError(
            f"In {where}, column {listing(leaks)} gives the labels away, by its "
            "values or by its blanks. Remove that column, or give --no-metadata."
        )
    return metadata.oddities(rows, where, headings) + [
        f"in {where}, column {name} alone has an AUC of {auc:.3f}. If it was filled in with knowledge "
        "of the labels, give --no-metadata."
        for name, auc in suspects
    ]


def about_test(
    training: pd.DataFrame, test: pd.DataFrame, where: str, headings: Mapping[str, str]
) -> list[str]:
    """Warnings about test rows that are unlike the training rows. Those that lack a column are refused."""
    learnt = _known(training)
    uses_counts = bool(training["count"].max() > 1)
    lacking = [name for name in learnt if name not in _known(test)]
    if uses_counts and test["patient_id"].str.startswith(NO_PATIENT).all():
        lacking.append("patient_id")
    if lacking:
        raise InputError(
            f"The test images in {where} have no {listing(lacking)}, which the blend learnt from. Add that "
            "under the labelled table's heading, or give --no-metadata."
        )
    unused = {name: blank for name, blank in _BLANKS.items() if name not in learnt}
    return Profile.of(training).doubts(test.assign(**unused), where, True, uses_counts, headings)


def _known(rows: pd.DataFrame) -> list[str]:
    return [name for name in _BLANKS if (rows[name].notna() & (rows[name] != "")).any()]
