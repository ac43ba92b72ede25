"""Holding records against what a run was trained on. All that scores or trains on them goes through here."""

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
    parents = request.parent.profile if request.parent else None
    found = _against(parents, records, f"the records {records.path}", config, uses_context)
    own = profile_of(records) if request.extras else None
    for extra in request.extras:  # Its patients are never context.
        found += _against(own, extra, f"--extra {extra.path}", config, uses_context=False)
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
    rows = records.rows
    leaks, suspects = label_guard.examine_metadata(rows, rows["target"], records.manifest.headings)
    if leaks:
        raise InputError(
            f"In {records.path}, column {listing(leaks)} gives the labels away, by "
            "its values or by its blanks. Prepare the records without it, or give --set metadata=false."
        )
    return [
        f"Warning: in {records.path}, column {name} alone has an AUC of {auc:.3f}. If it was filled in "
        "with knowledge of the labels, give --set metadata=false."
        for name, auc in suspects
    ]
