"""From tables, and images or their features, to a record set."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, get_args

import pandas as pd
from filelock import FileLock, Timeout

from ciffnet_support.atomic import (
    atomic_write,
    partial_folder,
    remove_drafts,
    require_unused,
    write_json,
    write_text,
)
from ciffnet_support.errors import InputError, counted, listing
from ciffnet_support.outputs import guard_outputs
from ciffnet_support.paths import PathLike, as_paths
from ciffnet_support.terminal import note, progress
from tfrecords_tools import folds as folding
from tfrecords_tools import limits, schema, sources, staging
from tfrecords_tools import masks as masking
from tfrecords_tools.delimited import column_key, to_csv
from tfrecords_tools.features import checked, read_features
from tfrecords_tools.labels import Positive, count_words
from tfrecords_tools.names import UNREAD_FORMATS, image_key
from tfrecords_tools.pixels import Geometry
from tfrecords_tools.records import Records
from tfrecords_tools.table import ALIASES, Table, one_patient, read_table

_SHARD_BYTES = 128 << 20
_SKIP_HINT = "--skip-bad leaves such images out, and records that it did."
_MASK_FIELDS = {
    "mask_piece": "piece", "mask_offset": "offset", "mask_length": "length", "mask_hash": "jpeg_hash",
    "fault": "fault",
}  # fmt: skip
MARKED = "a duplicate, by the table's tfrecord = -1"


class _Content(NamedTuple):
    """What the records will hold for each row of the table."""

    files: Sequence[sources.ImageFile]
    flag: str
    stage: Callable[..., list[staging.Staged]]
    settings: dict[str, Any]
    masks: Sequence[sources.ImageFile] | None = None


def prepare(
    images: PathLike | None = None,
    table: PathLike | Sequence[PathLike] = (),
    out: PathLike | None = None,
    *,
    features: PathLike | None = None,
    masks: PathLike | None = None,
    size: int = 384,
    folds: int = 5,
    seed: int = 0,
    geometry: Geometry = "crop",
    positive: Positive = "melanoma",
    columns: Mapping[str, str] | None = None,
    diagnoses: Mapping[str, str] | None = None,
    skip_bad: bool = False,
) -> Records:
    """Write patient-grouped records with fixed folds. The arguments are the flags of `ciffnet prepare`."""
    if (images is None) == (features is None) or out is None:
        raise InputError("Give either --images or --features, with --table and --out.")
    if features and (size, geometry, masks) != (384, "crop", None):
        raise InputError("--size, --geometry and --masks have no use with --features. Leave them out.")
    if not limits.SMALLEST_SIZE <= size <= limits.LARGEST_SIZE:
        raise InputError(f"--size must be from {limits.SMALLEST_SIZE} to {limits.LARGEST_SIZE}, not {size}.")
    if folds < 1 or seed < 0:
        raise InputError(f"--folds must be 1 or more and --seed 0 or more, not {folds} and {seed}.")
    if geometry not in get_args(Geometry) or positive not in get_args(Positive):
        raise InputError("--geometry must be crop or squash, and --positive melanoma or malignant.")
    guard_outputs(folders={"--out": out}, inputs=[images, features, masks, *as_paths(table)])
    parsed = read_table(table, positive, columns, diagnoses=diagnoses, drop_marked=True)
    _check_name_column(parsed, columns or {})
    if "fold" in parsed.rows:
        folding.check_given_folds(parsed.rows, folding.linked(parsed.rows, ["patient_id", "lesion_id"]))
    elif not parsed.label_source:
        folds = 1
    with (
        _open(images, features, size, geometry, parsed) as content,
        sources.open_source(Path(masks), "--masks") if masks else nullcontext() as mask_files,
    ):
        return _build(parsed, content._replace(masks=mask_files), Path(out), positive, folds, seed, skip_bad)


def prepare_for_scoring(
    images: PathLike | None,
    features: PathLike | None,
    tables: Sequence[Path],
    out: Path,
    size: int,
    geometry: Geometry,
    columns: Mapping[str, str],
) -> Records:
    """Records without labels or folds. With no table, all the images are one patient's."""
    parsed = read_table(tables, None, columns) if tables else None
    with _open(images, features, size, geometry, parsed) as content:
        if not content.files:
            raise InputError(f"Found no JPEG, PNG, BMP, TIFF, WebP or DICOM images in {images}.")
        if parsed:
            _check_name_column(parsed, columns)
        elif images:
            parsed = one_patient(_own_names(content.files, Path(images)))
        else:
            parsed = one_patient([str(file.path) for file in content.files])
        return _build(parsed, content, out, "melanoma", 1, 0, skip_bad=None)


@contextmanager
def _open(
    images: PathLike | None, features: PathLike | None, size: int, geometry: Geometry, table: Table | None
) -> Iterator[_Content]:
    if features:
        read = read_features(Path(features), table.name_columns[0] if table else None)
        if table:
            read.refuse_labels(table.rows)
        stage = partial(staging.stage_with, checked, (), label="Checking")
        settings = {"size": 0, "geometry": "crop", "features": read.vectors.shape[1]}
        yield _Content(read.files(), "--features", stage, settings)
    else:
        with sources.open_source(Path(images or "")) as files:
            stage = partial(staging.stage, size=size, geometry=geometry)
            yield _Content(files, "--images", stage, {"size": size, "geometry": geometry})


def _check_name_column(table: Table, columns: Mapping[str, str]) -> None:
    for role, name in columns.items():
        if column_key(role) in ALIASES["image_name"] and column_key(name) not in table.name_columns:
            raise InputError(f"--column {role}={name}: no table has such a column.")


def _own_names(files: Sequence[sources.ImageFile], images: Path) -> list[str]:
    """Name images that have no table: by their stems, or by their paths where stems are alike."""
    if hint := _misencoded(files):
        raise InputError(f"{images}: {hint}")
    paths = [file.path for file in files if file.path.suffix.lower() not in UNREAD_FORMATS]
    if len(paths) < len(files):
        unread = listing(file.path for file in files if file.path.suffix.lower() in UNREAD_FORMATS)
        fault = f"ciffnet does not read the format of {unread}. Convert such files to JPEG or PNG."
        if not paths:
            raise InputError(f"{images}: {fault}")
        note(f"Warning: left out {counted(len(files) - len(paths), 'file')}, since {fault}")
    alike = Counter(image_key(path.stem) for path in paths)
    return sorted(path.stem if alike[image_key(path.stem)] == 1 else str(path) for path in paths)


def _misencoded(files: Sequence[sources.ImageFile]) -> str:
    paths = [file.path for file in files if "\N{REPLACEMENT CHARACTER}" in str(file.path)]
    return f"Rename these files, whose names are not UTF-8: {listing(paths)}. " if paths else ""


def _build(
    table: Table,
    content: _Content,
    out: Path,
    positive: Positive,
    folds: int,
    seed: int,
    skip_bad: bool | None,  # None where the command has no such flag
) -> Records:
    hint, files = "" if skip_bad is None else _SKIP_HINT, content.files
    rows = table.rows.assign(diagnosis="" if table.diagnoses is None else table.diagnoses["code"])
    rows = rows.sort_values(["patient_id", "image_name"])
    found = sources.match(rows["image_name"].tolist(), files)
    skipped = {name: "missing" for name, file in zip(rows["image_name"], found, strict=True) if not file}
    if skipped and not skip_bad:
        raise InputError(
            f"Of the table's {counted(len(rows), 'image')}, {len(skipped)} "
            f"{'is' if len(skipped) == 1 else 'are'} missing from the {len(files)} under {content.flag}: "
            f"{listing(skipped, 50)}. {_misencoded(files)}{hint}"
        )
    skipped |= dict.fromkeys(table.marked, MARKED)
    unnamed = len(sources.unnamed([*rows["image_name"], *table.marked], files))
    settings = content.settings | {"positive": positive, "seed": seed}
    asked = repr((settings, folds, to_csv(table.rows), staging.describe(found)))
    if content.masks is not None:
        masks = masking.match(rows["image_name"].tolist(), found, content.masks)
        rows = rows.assign(
            **{k: pd.Series(v, rows.index, object) for k, v in (("file", found), ("mask", masks))}
        )
        asked += repr(staging.describe(masks))
    # Version 1 held no diagnoses, so its digest leaves them out.
    earlier, request = (
        schema.content_hash((asked + more).encode()) for more in ("", ",".join(rows["diagnosis"]))
    )
    if (out / schema.MANIFEST).is_file() and (done := Records(out)).manifest.request in (earlier, request):
        done.verify()
        done.manifest.unnamed_files = unnamed
        note(f"{out} is already prepared from these inputs.")
        return done
    require_unused(out)
    out = out.resolve()
    work = partial_folder(out)
    work.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(work / "lock", timeout=0):
            remove_drafts(out.parent, out.name)
            rows = rows[[file is not None for file in found]]
            staged = content.stage([file for file in found if file], folder=work)
            rows = rows.join(pd.DataFrame(staged, index=rows.index, columns=staging.Staged._fields))
            rows["features_hash"] = ""
            if "features" in settings:  # Equal JPEGs are duplicates, but equal vectors need not be.
                rows = rows.assign(features_hash=rows["jpeg_hash"], jpeg_hash="")
            rows = _with_masks(rows, settings, work)
            broken = rows[rows["fault"] != ""].set_index("image_name")["fault"].to_dict()
            if broken and not skip_bad:
                faults = listing((f"{name}: {fault}" for name, fault in broken.items()), 200, "\n  ")
                raise InputError(f"{counted(len(broken), 'image')} cannot be read:\n  {faults}\n{hint}")
            rows = rows[rows["fault"] == ""]
            if rows.empty:
                raise InputError(f"None of the table's images could be read from {content.flag}.")
            rows["fold"] = folding.assign_folds(rows, folds, seed)
            described = {"label_source": table.label_source, "skipped": skipped | broken, "request": request}
            inputs: dict[str, object] = {"name_column": table.name_columns[0], "unnamed_files": unnamed}
            if table.diagnoses is not None:
                inputs["diagnoses"] = count_words(table.diagnoses.loc[rows.index], rows["target"])
            with atomic_write(out) as draft:
                _write(rows, work, draft, settings | described | inputs)
    except Timeout:
        raise InputError(f"Another process is preparing {out}.") from None
    shutil.rmtree(work)
    return Records(out)


def _with_masks(rows: pd.DataFrame, settings: Mapping[str, Any], work: Path) -> pd.DataFrame:
    """Stage the masks of the images that could be read. A mask's fault becomes its row's."""
    rows = rows.assign(**schema.NO_MASK, mask_piece="")
    if "mask" in rows and len(own := rows[rows["mask"].notna() & (rows["fault"] == "")]):
        staged = masking.stage(
            list(own["mask"]), list(own["file"]), settings["size"], settings["geometry"], work
        )
        for column, field in _MASK_FIELDS.items():
            rows.loc[own.index, column] = [getattr(one, field) for one in staged]
    return rows


def _write(rows: pd.DataFrame, work: Path, out: Path, described: Mapping[str, object]) -> None:
    out.mkdir()
    before = rows.groupby("fold")["length"].cumsum() - rows["length"]
    number = before.groupby(rows["patient_id"]).transform("first") // _SHARD_BYTES
    rows["shard"] = list(map(schema.shard_name, rows["fold"], number))
    shards = {}

    def read(piece: str, offset: int, length: int) -> bytes:
        return sources.read_span(work / piece, offset, length) if piece else b""

    def patients(part: pd.DataFrame) -> Iterator[tuple[list[Any], list[bytes], list[bytes]]]:
        for _, group in groupby(part.itertuples(), attrgetter("patient_id")):  # they are sorted
            own = list(group)
            masks = [read(row.mask_piece, row.mask_offset, row.mask_length) for row in own]
            yield own, [read(row.piece, row.offset, row.length) for row in own], masks

    with progress("Writing", len(rows)) as advance:
        for name, part in rows.groupby("shard"):
            offsets = schema.write_shard(out / name, patients(part))
            rows.loc[part.index, "offset"], rows.loc[part.index, "mask_offset"] = offsets
            shards[name] = schema.Shard(
                bytes=(out / name).stat().st_size, sha256=schema.file_sha256(out / name)
            )
            advance(len(part))
    write_text(out / schema.INDEX, to_csv(rows.sort_index()[list(schema.INDEX_COLUMNS)]))
    counts = {
        "folds": rows["fold"].nunique(),
        "images": len(rows),
        "patients": rows["patient_id"].nunique(),
        "positives": int((rows["target"] == 1).sum()),
        "masks": int((rows["mask_hash"] != "").sum()),
        "index_sha256": schema.file_sha256(out / schema.INDEX),
        "shards": shards,
    }
    write_json(out / schema.MANIFEST, schema.Manifest.model_validate({**described, **counts}).model_dump())
