"""What `prepare` tells its user about a finished record set."""

from pathlib import Path

import pandas as pd

from tfrecords_tools._support.errors import counted, listing
from tfrecords_tools._support.terminal import say, show_table
from tfrecords_tools.links.groups import NO_PATIENT
from tfrecords_tools.records import Records
from tfrecords_tools.schema import MARKED_DUPLICATE, Manifest

_LONGEST_WORD = 70


def show_summary(records: Records, out: Path) -> None:
    """`out` is the record set's folder as the user wrote it."""
    _show_folds(records, out)
    _show_labels(records)
    _show_patients(records.rows)
    _show_files(records.manifest)
    _show_columns(records.manifest)
    for remark in records.manifest.remarks:
        say(remark)
    if not records.labelled:
        say(f"Next: ciffnet predict --run RUN --out submission.csv --records {out}")
        return
    if records.manifest.features:
        say("If a model was fitted on these labels, its features must be out of fold, on these very folds.")
    say(f"Next: ciffnet train --run runs/default --phase all --fold all --records {out}")


def _show_folds(records: Records, out: Path) -> None:
    manifest = records.manifest
    lines = []
    for name, part in [*records.rows.groupby("fold"), ("all", records.rows)]:
        sizes = part["patient"].value_counts()
        positives = (part["target"] == 1).sum() if records.labelled else "-"
        lines.append([name, len(sizes), len(part), positives, f"{sizes.median():g}", sizes.max()])
    header = ["fold", "patients", "images", manifest.positive, "median lesions", "most lesions"]
    if manifest.features:
        title = f"{out}: {counted(manifest.features, 'feature')}"
    elif manifest.is_table_only:
        title = f"{out}: {counted(len(manifest.kept), 'column')}, with no images"
    else:
        title = f"{out}: {manifest.size} px, {manifest.geometry}"
    show_table(header, lines, title)
    if manifest.feature_names:
        say(f"The features are {listing(manifest.feature_names, 50)}.")


def _show_labels(records: Records) -> None:
    if not records.labelled:
        say("No labels: found no target or diagnosis column (name one with --column target=NAME).")
        return
    manifest = records.manifest
    say(f"Labels ({manifest.positive}) are from column {manifest.label_source}.")
    if manifest.diagnoses:
        lines = [
            [count.word[:_LONGEST_WORD], count.code or "unknown", count.negative, count.positive]
            for count in manifest.diagnoses
        ]
        show_table(["diagnosis", "read as", "negative", manifest.positive], lines)
    one_class = [fold for fold, part in records.rows.groupby("fold") if part["target"].nunique() < 2]
    if one_class:
        say(f"Warning: with one class only, the AUC will be undefined in fold {listing(one_class)}.")


def _show_patients(rows: pd.DataFrame) -> None:
    anonymous = (rows["patient_id"] == NO_PATIENT + rows["image_name"]).sum()
    if anonymous == len(rows):
        say(
            "Warning: the table has no patient ids (column patient_id), so each image is a patient of its "
            "own and context cannot be learnt. Name the column with --column patient_id=NAME."
        )
    elif anonymous:
        say(
            f"Found no patient id for {counted(anonymous, 'image')}; each such image is a patient of its own."
        )
    if twins := rows["lesion"].duplicated(keep=False).sum():
        say(
            f"{twins:,} images are copies, or show a lesion that another image shows. They share a fold and "
            "are never each other's context. Column lesion of index.csv has the same number for them."
        )


def _show_columns(manifest: Manifest) -> None:
    if manifest.kept:
        say(f"Kept {counted(len(manifest.kept), 'column')}: {listing(manifest.kept, 60)}.")
        if manifest.is_table_only:
            say("A model takes them all, unless `train` has --set inputs=COLUMN,COLUMN.")
        elif manifest.label_source:
            say("A model takes only those that `train` names with --set inputs=COLUMN,COLUMN.")
    if unused := manifest.unused_columns:
        say(
            f"Not used, and not stored: {listing(unused, 60)}. To have one as a model's input, or to report "
            f"results by it, add --keep COLUMN."
        )


def _show_files(manifest: Manifest) -> None:
    marked = [name for name, reason in manifest.skipped.items() if reason == MARKED_DUPLICATE]
    bad = [name for name, reason in manifest.skipped.items() if reason != MARKED_DUPLICATE]
    if marked:
        say(f"Left out {counted(len(marked), 'duplicate')} with tfrecord = -1: {listing(marked)}.")
    if bad:
        say(f"Skipped {counted(len(bad), 'image')}, which the manifest lists: {listing(bad)}.")
    if manifest.masks:
        say(f"Found a mask for {manifest.masks:,} of {counted(manifest.images, 'image')}.")
    if manifest.unnamed_files:
        unnamed = counted(manifest.unnamed_files, "vector" if manifest.features else "image file")
        say(f"Left out {unnamed} that no row names.")
