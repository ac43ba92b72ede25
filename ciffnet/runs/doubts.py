"""Holding records against what a run was trained on. All that scores or trains on them goes through here."""

import numpy as np

from ciffnet.config import Config
from ciffnet.runs.folder import Run, profile_of
from ciffnet.runs.request import Request
from ciffnet_support.errors import InputError, listing
from tfrecords_tools import label_guard, metadata
from tfrecords_tools.profile import Profile
from tfrecords_tools.records import Records


def about_scoring(run: Run, records: Records, where: str, uses_context: bool) -> list[str]:
    """Warnings about `records`, which are called `where`. Their features are in the run's order."""
    return _against(run.profile, records, where, run.config, uses_context)


def about_training(request: Request, config: Config, uses_context: bool) -> list[str]:
    """Warnings about a run's records, alone and beside those of its parent, and about its `--extra`."""
    records = request.records
    where = f"the records {records.path}"
    found = _against(None, records, where, config, uses_context=False)
    if request.parent and request.parent.profile:
        found = _against(request.parent.profile, records, where, config, uses_context)
    for extra in request.extras:  # Its patients are never context.
        found += _against(profile_of(records), extra, f"--extra {extra.path}", config, uses_context=False)
    if config.metadata:
        for one in records, *request.extras:
            found += _labels_in_metadata(one)
    return found


def _against(
    profile: Profile | None, records: Records, where: str, config: Config, uses_context: bool
) -> list[str]:
    rows, manifest = records.rows, records.manifest
    if profile is None:
        found = metadata.oddities(rows, where, manifest.headings) if config.metadata else []
    else:
        found = profile.doubts(rows, where, config.metadata, uses_context, manifest.headings)
    if profile and profile.features:
        names = manifest.feature_names or [f"features[:, {n}]" for n in range(manifest.features)]
        found += profile.feature_doubts(rows, records.vectors, names, where)
    return [f"Warning: {doubt}" for doubt in found]


def _labels_in_metadata(records: Records) -> list[str]:
    """Refuse an age, sex or site that holds the labels, and warn of one that comes close."""
    fields = ["age", *metadata.CATEGORIES]
    called = [records.manifest.headings.get(name, name) for name in fields]
    columns = [records.rows["age"].fillna(-1)]
    for name in metadata.CATEGORIES:
        columns.append(metadata.category_of(records.rows[name], name).factorize(sort=True)[0])
    found = label_guard.examine(np.column_stack(columns), records.rows["target"].to_numpy())
    if found.labels:
        raise InputError(
            f"In {records.path}, column {listing(called[n] for n in found.labels)} gives the labels away, by "
            "its values or by its blanks. Prepare the records without it, or give --set metadata=false."
        )
    return [
        f"Warning: in {records.path}, column {called[n]} alone has an AUC of {auc:.3f}. If it was filled in "
        "with knowledge of the labels, give --set metadata=false."
        for n, auc in found.suspects.items()
    ]
