"""The steps that make a record set: match rows to files, stage the files, assign folds, and write."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from filelock import FileLock, Timeout

from tfrecords_tools._support.errors import InputError, counted, listing
from tfrecords_tools._support.files import (
    atomic_write,
    partial_folder,
    read_span,
    remove_drafts,
    require_unused,
    write_json,
)
from tfrecords_tools._support.messages import logger
from tfrecords_tools.folds import assign_folds
from tfrecords_tools.images import sources, staging
from tfrecords_tools.labels import Positive, opposite
from tfrecords_tools.labels.reading import count_words
from tfrecords_tools.links.groups import connected, with_groups
from tfrecords_tools.links.overlap import Identities
from tfrecords_tools.names import twin_hint
from tfrecords_tools.records import Records, flow, kept_file, schema
from tfrecords_tools.records.contents import Content, ImageContent
from tfrecords_tools.records.migrations import require_sound_folds
from tfrecords_tools.records.writing import write_record_set
from tfrecords_tools.tables.cells import measurements
from tfrecords_tools.tables.columns import column_key, heading
from tfrecords_tools.tables.files import TableSource
from tfrecords_tools.tables.output import to_csv
from tfrecords_tools.tables.table import Table


class Options(NamedTuple):
    """The defaults suit records that are only to be scored."""

    positive: Positive = "melanoma"
    folds: int = 1
    seed: int = 0
    skip_bad: bool = False
    bad_image_hint: str = ""  # This ends each message about missing or broken images.


class _Plan(NamedTuple):
    """What is known before any file is converted."""

    rows: pd.DataFrame  # the rows that have a `file`, sorted by patient and name
    skipped: dict[str, str]  # why each other image is left out
    unnamed_files: int
    settings: dict[str, Any]
    request: str  # a digest of the inputs and settings
    older_requests: tuple[str, ...]  # the same without what format versions 1 and 2 did not hold


def build(table: Table, content: Content, out: Path, options: Options) -> Records:
    """Write the record set `out`, unless it was already made from the same inputs."""
    plan = _plan(table, content, options)
    if (finished := _already_built(out, plan, table)) is not None:
        return finished
    require_unused(out)
    out = out.resolve()
    with _work_folder(out) as work:
        rows = content.stage(plan.rows, work)
        broken = _broken_images(rows, options)
        if len(broken) == len(rows):
            raise InputError(f"None of the table's images could be read from {content.flag}.")
        identities = content.identities(rows, work)
        rows, copies = identities.rows, identities.copies()
        contradicted = _with_opposite_labels(
            rows.assign(copy=connected(len(rows), copies)), work, content, options
        )
        usable = ~rows["image_name"].isin(contradicted).to_numpy()
        if not usable.any():
            raise InputError("Every image has a copy with the opposite label, so none is left.")
        rows = with_groups(rows, copies)[usable]
        rows["fold"] = assign_folds(rows, options.folds, options.seed)
        signatures = None if identities.signatures is None else identities.signatures[usable]
        if signatures is None:
            # Whether equal numbers are copies depends on the whole set, and a score must not depend on other
            # patients. So such rows share a group, but may still be each other's context.
            rows["lesion"] = with_groups(rows)["lesion"]
        with atomic_write(out) as draft:
            description = _description(table, plan, rows, broken, contradicted)
            write_record_set(rows, table.kept, signatures, work, draft, description)
    return Records(out)


def _plan(table: Table, content: Content, options: Options) -> _Plan:
    rows = table.rows.assign(diagnosis="" if table.diagnoses is None else table.diagnoses["code"])
    rows = rows.sort_values(["patient_id", "image_name"])
    names = rows["image_name"].tolist()
    found = content.find(names)
    rows["file"] = pd.Series(found, rows.index, object)
    missing = [name for name, file in zip(names, found, strict=True) if file is None]
    if missing and not options.skip_bad:
        raise _missing_images(missing, names, content, options)

    # Stored manifests hold a digest of this text, so its form must not change.
    settings: dict[str, Any] = content.settings() | {"positive": options.positive, "seed": options.seed}
    unnamed = {key: value for key, value in settings.items() if key != "feature_names"}
    asked = repr((unnamed, options.folds, to_csv(table.rows), staging.describe(found)))
    masks = content.find_masks(rows)
    if masks is not None:
        rows["mask"] = pd.Series(masks, rows.index, object)
        asked += repr(staging.describe(masks))
    with_diagnoses = asked + ",".join(rows["diagnosis"])
    with_names = with_diagnoses + "\n".join(settings.get("feature_names", ()))
    used = set(found)
    unused = [file for file in content.files if file not in used]
    return _Plan(
        rows=rows[rows["file"].notna()],
        skipped=dict.fromkeys(missing, "missing") | dict.fromkeys(table.marked, schema.MARKED_DUPLICATE),
        unnamed_files=len(sources.unnamed([*names, *table.marked, *table.of_other_types], unused)),
        settings=settings,
        request=schema.content_hash(with_names.encode()),
        older_requests=tuple(schema.content_hash(text.encode()) for text in (asked, with_diagnoses)),
    )


def _missing_images(
    missing: Sequence[str], names: Sequence[str], content: Content, options: Options
) -> InputError:
    verb = "is" if len(missing) == 1 else "are"
    hints = twin_hint(missing, names) + sources.encoding_hint(content.files)
    if isinstance(content, ImageContent):
        hints += sources.outside_hint(missing)
    return InputError(
        f"Of the table's {counted(len(names), 'image')}, {len(missing)} {verb} missing from the "
        f"{len(content.files)} under {content.flag}: {listing(missing, 50)}. "
        f"{hints}{options.bad_image_hint}"
    )


def _already_built(out: Path, plan: _Plan, table: Table) -> Records | None:
    if not (out / schema.MANIFEST).is_file():
        return None
    records = Records(out)
    if records.manifest.request not in (plan.request, *plan.older_requests):
        return None
    records.verify()
    if not _keeps_columns(records, table):
        return None
    # Files that no row names are not in the digest, so their number may have changed.
    records.manifest.unnamed_files = plan.unnamed_files
    require_sound_folds(records)
    logger.info(f"{out} is already prepared from these inputs.")
    records.manifest.remarks = list(table.remarks)  # Older records lack them.
    return records


def _keeps_columns(records: Records, table: Table) -> bool:
    """Add the kept columns that finished records lack, unless one that they have has changed.

    It spares a user who thinks of another column the resizing, and runs go on finding their records.
    """
    if table.kept.columns.empty:
        return True
    manifest, names = records.manifest, records.rows["image_name"]
    asked = table.kept.set_axis(table.rows["image_name"]).loc[names].set_axis(names.index)
    stored = records.kept_columns(manifest.kept)
    spelling = {name: heading(manifest.kept, column_key(name)) for name in asked}
    if any(asked[name].tolist() != stored[theirs].tolist() for name, theirs in spelling.items() if theirs):
        return False
    if new := [name for name, theirs in spelling.items() if not theirs]:
        if manifest.is_table_only:  # More columns can show more rows to be copies, which changes the folds.
            numbers = measurements(stored.join(asked[new]), {**manifest.kept_roles, **table.kept_roles})
            one, other = records.rows["group"].to_numpy()[Identities(records.rows, None, numbers).copies()].T
            if (one != other).any():
                return False
        manifest.kept_sha256 = kept_file.write(records.path, names, stored.join(asked[new]))
        manifest.kept += new
        manifest.kept_roles |= {name: role for name, role in table.kept_roles.items() if name in new}
        manifest.unused_columns = [name for name in table.unused if name not in manifest.kept]
        manifest.tables = _checksums(table.sources)
        write_json(records.path / schema.MANIFEST, manifest.model_dump())
        logger.info(f"Added {listing(new)} to the kept columns of {records.path}.")
    return True


@contextmanager
def _work_folder(out: Path) -> Iterator[Path]:
    """A locked folder for staged files. It is removed only on success, so that a rerun can reuse them."""
    work = partial_folder(out)
    work.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(work / "lock", timeout=0):
            remove_drafts(out.parent, out.name)
            yield work
    except Timeout:
        raise InputError(f"Another process is preparing {out}.") from None
    shutil.rmtree(work)


def _broken_images(rows: pd.DataFrame, options: Options) -> dict[str, str]:
    """The fault of each image that could not be staged. Any is an error, unless they are to be skipped."""
    faulty = rows[rows["fault"] != ""]
    broken = dict(zip(faulty["image_name"], faulty["fault"], strict=True))
    if broken and not options.skip_bad:
        faults = listing((f"{name}: {fault}" for name, fault in broken.items()), 200, "\n  ")
        raise InputError(
            f"{counted(len(broken), 'image')} cannot be read:\n  {faults}\n{options.bad_image_hint}"
        )
    return broken


def _with_opposite_labels(
    rows: pd.DataFrame, work: Path, content: Content, options: Options
) -> dict[str, str]:
    """The fault of each image whose copy has the other label. Any is an error without `skip_bad`."""

    def jpeg(index: int) -> bytes:
        row = rows.loc[index]
        return read_span(work / row["piece"], row["offset"], row["length"])

    found = opposite.find(rows, jpeg)
    thing = "image" if isinstance(content, ImageContent) else "vector"
    if found and not options.skip_bad:
        copies = listing(map(opposite.describe, found), 200, "\n  ")
        raise InputError(
            f"In {content.flag}, each line here is one {thing} with opposite labels:\n  {copies}\n"
            f"Correct the table. {options.bad_image_hint}"
        )
    return {
        name: f"one {thing} with opposite labels: {opposite.describe(copies)}"
        for copies in found
        for name in copies["image_name"]
    }


def _checksums(tables: Sequence[TableSource]) -> dict[str, str]:
    """Tables of one name are numbered."""
    names = [table.file_name for table in tables]
    return {
        name if names.count(name) == 1 else f"{name} ({number})": table.sha256()
        for number, (name, table) in enumerate(zip(names, tables, strict=True), start=1)
    }


def _description(
    table: Table, plan: _Plan, rows: pd.DataFrame, broken: dict[str, str], contradicted: dict[str, str]
) -> dict[str, Any]:
    """The manifest's fields that tell how `rows` were made."""
    exclusions = {
        flow.MARKED_DUPLICATES: table.marked,
        flow.OTHER_TYPE: table.of_other_types,
        flow.MISSING: [name for name, reason in plan.skipped.items() if reason != schema.MARKED_DUPLICATE],
        flow.UNREADABLE: broken,
        flow.OPPOSITE_LABELS: contradicted,
    }
    fields = plan.settings | {
        "label_source": table.label_source,
        "skipped": plan.skipped | broken | contradicted,
        "request": plan.request,
        "name_column": table.name_columns[0],
        "unnamed_files": plan.unnamed_files,
        "headings": table.headings,
        "remarks": table.remarks,
        "kept_roles": table.kept_roles,
        "unused_columns": table.unused,
        "flow": flow.steps(pd.concat([table.rows, table.left_out], join="inner"), exclusions),
        "tables": _checksums(table.sources),
    }
    if table.diagnoses is not None:
        fields["diagnoses"] = count_words(table.diagnoses.loc[rows.index], rows["target"])
    return fields
