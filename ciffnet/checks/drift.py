"""Checks new data for drift from a run's training data."""

import shlex
from collections.abc import Sequence

from ciffnet.checks import input_guard
from ciffnet.data import input_columns
from ciffnet.data.profile import Profile
from ciffnet.runs.folder import Run, profile_of
from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools.labels import leaks
from tfrecords_tools.records import Records
from tfrecords_tools.tables import metadata


def about_scoring(
    run: Run, records: Records, where: str, uses_context: bool, have_a_table: bool = True
) -> list[str]:
    """Return warnings about `records`, naming them as `where`. Their features must be in the run's order.

    Records that lack a column of the run's inputs are refused, unless they were made without any table.
    """
    if have_a_table and (lacking := input_columns.lacking(records, run.description.inputs)):
        raise InputError(
            f"{run.path} takes columns that {records.path} has not kept: {listing(lacking, 50)}. Repeat its "
            f"`prepare` with a flag for each, such as --keep {shlex.quote(lacking[0])}."
        )
    return _drift_from(run.profile, records, where, run, uses_context, have_a_table)


def about_training(run: Run, parent: Run | None, sets: Sequence[Records], uses_context: bool) -> list[str]:
    """Return warnings about a run's records and its `--extra`, and about drift from its parent's records."""
    (records, *extras), columns = sets, run.description.inputs
    parents = parent.profile if parent else None
    found = _drift_from(parents, records, f"the records {records.path}", run, uses_context)
    own = profile_of(records, columns) if extras else None
    for extra in extras:  # The patients of --extra are never context.
        found += _drift_from(own, extra, f"--extra {extra.path}", run, uses_context=False)
    for one in records, *extras:
        if run.config.metadata:
            found += _labels_in_metadata(one)
        found += input_guard.examine(one, columns)
    return found


def _drift_from(
    profile: Profile | None,
    records: Records,
    where: str,
    run: Run,
    uses_context: bool,
    have_a_table: bool = True,
) -> list[str]:
    rows, manifest = records.rows, records.manifest
    config, columns = run.config, run.description.inputs
    if profile is None:
        found = metadata.oddities(rows, where, manifest.headings) if config.metadata else []
    else:
        found = profile.drift(rows, where, config.metadata, uses_context, manifest.headings, have_a_table)
    if profile and profile.features:
        names = manifest.feature_names or [f"features[:, {n}]" for n in range(manifest.features)]
        found += profile.feature_drift(rows, records.vectors, names, where)
    if lacking := input_columns.lacking(records, columns):
        found.append(
            f"in {where}, these inputs of the model are not given, and count as unknown: "
            f"{listing(lacking, 50)}. Give a table that has them, and --keep them if you prepare records."
        )
    if profile and columns:
        found += profile.input_drift(rows, input_columns.cells_of(records, columns), columns, where)
    return found


def _labels_in_metadata(records: Records) -> list[str]:
    """Refuse an age, sex or site that holds the labels, and warn of one that comes close."""
    rows = records.rows
    leaking, suspects = leaks.examine_metadata(rows, rows["target"], records.manifest.headings)
    if leaking:
        raise InputError(
            f"In {records.path}, column {listing(leaking)} gives the labels away, by "
            "its values or by its blanks. Prepare the records without it, or give --set metadata=false."
        )
    return [
        f"in {records.path}, column {name} alone has an AUC of {auc:.3f}. If it was filled in "
        "with knowledge of the labels, give --set metadata=false."
        for name, auc in suspects
    ]
