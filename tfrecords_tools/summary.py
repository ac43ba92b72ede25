"""What `prepare` tells its user about a finished record set."""

from pathlib import Path

import pandas as pd

from tfrecords_tools._support.errors import counted, listing
from tfrecords_tools._support.terminal import say, show_table
from tfrecords_tools.labels import UNLABELLED
from tfrecords_tools.links.groups import NO_PATIENT
from tfrecords_tools.records import Records
from tfrecords_tools.records.schema import MARKED_DUPLICATE, Manifest
from tfrecords_tools.tables.table import FROM_FOLDERS

_LONGEST_WORD = 70


def show_summary(records: Records, out: Path) -> None:
    """`out` is the record set's folder as the user wrote it."""
    _show_folds(records, out)
    _show_labels(records)
    _show_patients(records.rows, has_a_table=records.manifest.label_source != FROM_FOLDERS)
    _show_files(records.manifest)
    _show_columns(records.manifest)
    for remark in records.manifest.remarks:
        say(remark)
    if not records.labelled:
        say(f"Next: ciffnet predict --run RUN --out submission.csv --records {out}")
        return
    if records.manifest.features:
        say("If a model was fitted on these labels, its features must be out of fold, on these very folds.")
    hint = "  # on a CPU, add --config b0_frozen" if records.manifest.size else ""
    say(f"Next: ciffnet train --records {out} --run runs/default --controls{hint}")


def _show_folds(records: Records, out: Path) -> None:
    manifest = records.manifest
    lines = []
    for name, part in [*records.rows.groupby("fold"), ("all", records.rows)]:
        sizes = part["patient"].value_counts()
        positives = (part["target"] == 1).sum() if records.labelled else "-"
        lines.append(
            {"fold": name, "patients": len(sizes), "images": len(part), manifest.positive: positives}
            | ({"no label": (part["target"] == UNLABELLED).sum()} if _is_partly_labelled(records) else {})
            | {"median lesions": f"{sizes.median():g}", "most lesions": sizes.max()}
        )
    if manifest.features:
        title = f"{out}: {counted(manifest.features, 'feature')}"
    elif manifest.is_table_only:
        title = f"{out}: {counted(len(manifest.kept), 'column')}, with no images"
    else:
        title = f"{out}: {manifest.size} px, {manifest.geometry}"
    show_table(list(lines[0]), [list(line.values()) for line in lines], title)
    if manifest.feature_names:
        say(f"The features are {listing(manifest.feature_names, 50)}.")


def _is_partly_labelled(records: Records) -> bool:
    return records.labelled and records.manifest.unlabelled > 0


def _show_labels(records: Records) -> None:
    if not records.labelled:
        say("No labels: found no target or diagnosis column (name one with --column target=NAME).")
        return
    manifest = records.manifest
    source = (
        manifest.label_source if manifest.label_source == FROM_FOLDERS else f"column {manifest.label_source}"
    )
    source = source.replace(", then ", ", or where that gives none, from ")
    say(f"Labels ({manifest.positive}) are from {source}.")
    if manifest.unlabelled:
        say(
            f"Found no label for {counted(manifest.unlabelled, 'image')}. Such lesions are context only: "
            "they are their patients' other lesions, and count in no loss and no figure."
        )
    if manifest.diagnoses:
        header = [
            "diagnosis",
            "read as",
            "negative",
            manifest.positive,
            *["no label"] * bool(manifest.unlabelled),
        ]
        lines = [
            [one.word[:_LONGEST_WORD], one.code or "unknown", one.negative, one.positive, one.unlabelled]
            for one in manifest.diagnoses
        ]
        show_table(header, [line[: len(header)] for line in lines])
    one_class = [fold for fold, part in records.rows.groupby("fold") if not {0, 1} <= set(part["target"])]
    if one_class:
        say(f"Warning: with one class only, the AUC will be undefined in fold {listing(one_class)}.")


def _show_patients(rows: pd.DataFrame, has_a_table: bool) -> None:
    anonymous = (rows["patient_id"] == NO_PATIENT + rows["image_name"]).sum()
    if anonymous == len(rows):
        hint = (
            "Name their column with --column patient_id=NAME." if has_a_table else "Give them in a --table."
        )
        say(
            "Warning: there are no patient ids, so each image is a patient of its own and context cannot be "
            f"learnt. {hint}"
        )
    elif anonymous:
        say(
            f"Found no patient id for {counted(anonymous, 'image')}; each such image is a patient of its own."
        )
    if twins := rows["lesion"].duplicated(keep=False).sum():
        say(
            f"{twins:,} images are copies, or show a lesion that another image shows. They share a fold and "
            "are never each other's context. They have the same `lesion` in the records' index.csv."
        )


def _show_columns(manifest: Manifest) -> None:
    if manifest.kept:
        say(f"Kept {counted(len(manifest.kept), 'column')}: {listing(manifest.kept, 60)}.")
        if manifest.is_table_only:
            say("A model takes them all, unless `train` has --set inputs=COLUMN,COLUMN.")
        elif manifest.label_source:
            say("To use one as a model's input, give `train` --set inputs=COLUMN.")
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
