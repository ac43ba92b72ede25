"""Checking records from before format version 4, which were prepared without a search for copies."""

from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools.labels import opposite
from tfrecords_tools.links.groups import connected, describe_split_groups, with_groups
from tfrecords_tools.records import Records


def require_sound_folds(records: Records) -> None:
    """Refuse older records whose folds split linked images, or whose copies have opposite labels.

    Runs that were trained on them still open and resume. Only new work on their folds is refused.

    Args:
        records: Records of any version.
    """
    if records.manifest.format_version >= 4:
        return
    rows, copies = records.rows, records.identities().copies()
    faults = describe_split_groups(with_groups(rows, copies))
    contradicted = opposite.find(rows.assign(copy=connected(len(rows), copies)), records.jpeg)
    faults += [f"opposite labels: {opposite.describe(one)}" for one in contradicted]
    if faults:
        lines = listing(faults, 20, "\n  ")
        raise InputError(
            f"An earlier ciffnet prepared {records.path}, and missed these links, so a new run's figures "
            f"would be wrong:\n  {lines}\nPrepare the records again, into another folder."
        )
