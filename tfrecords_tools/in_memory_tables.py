"""Writing tables, scores and features that are in memory as the files that the commands read."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools.in_memory_names import RowNames, has_names, is_path

_SCORES = ("predictions", "submission")


def write_tables(value: Any, place: Path, names: RowNames) -> Any:
    """Write one table, a list of them, or a dict of them whose keys name the models.

    The name of `place` is that of the argument.
    """
    argument = place.name
    if isinstance(value, list | tuple) and not _is_number(value[0]):
        numbered = {f"{argument} {n}": one for n, one in enumerate(value, 1)}
        return list(write_tables(numbered, place, names).values())
    if not isinstance(value, Mapping) or _is_scores_by_name(value):
        return _write_table(value, place.with_suffix(".csv"), names, argument)
    stems = pd.Index([str(key).replace("/", "_").replace("\\", "_") for key in value])
    if (alike := stems.str.lower().duplicated(keep=False)).any():
        raise InputError(
            f"`{argument}` has keys that are too much alike: {listing(stems[alike])}. Rename one."
        )
    place.mkdir()
    return {
        key: _write_table(one, place / f"{stem}.csv", names, argument)
        for stem, (key, one) in zip(stems, value.items(), strict=True)
    }


def _is_number(value: object) -> bool:
    return value is None or (np.isscalar(value) and not is_path(value))


def _is_scores_by_name(value: object) -> bool:
    return isinstance(value, Mapping) and all(map(_is_number, value.values()))


def _write_table(value: Any, path: Path, names: RowNames, argument: str) -> Any:
    if is_path(value):
        return value
    if _is_scores_by_name(value):
        value = pd.Series(value).rename_axis("image_name")
    if isinstance(value, pd.DataFrame):
        frame = value
    elif argument in _SCORES:
        frame = _scores(value, names, argument)
    elif isinstance(value, pd.Series):
        frame = value.to_frame(value.name or "target")
    else:
        raise InputError(f"`{argument}` needs a file or a data frame. Give it as a pandas.DataFrame.")
    _with_index_as_columns(frame).to_csv(path, index=False)
    return path


def _scores(value: Any, names: RowNames, argument: str) -> pd.DataFrame:
    if isinstance(value, pd.Series):
        return value.to_frame("score").set_axis(names.of_index(argument, value.index))
    scores = np.asarray(value)
    if scores.ndim != 1:
        raise InputError(
            f"`{argument}` needs a file, a data frame or one score for each image, and has the shape "
            f"{scores.shape}. Of several classes' scores, give the positive one's."
        )
    return pd.DataFrame({"score": scores}, names.by_position(argument, len(scores)))


def _with_index_as_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Keep an index that says something: one with a name, or one of text, which is taken for image names."""
    if any(frame.index.names):
        return frame.reset_index([name for name in frame.index.names if name and name not in frame])
    if isinstance(frame.index, pd.MultiIndex) or not has_names(frame.index):
        return frame
    return frame.reset_index(names="index" if "image_name" in frame else "image_name")


def write_features(value: Any, place: Path, names: RowNames) -> Path:
    if isinstance(value, pd.DataFrame):
        return Path(_write_table(value, place.with_suffix(".csv"), names, "features"))
    if isinstance(value, Mapping) and value.keys() & {"image_name", "features"}:
        arrays = _in_step(value)
    elif isinstance(value, Mapping):
        arrays = {"image_name": list(map(str, value)), "features": list(value.values())}
    elif isinstance(value, pd.Series):
        arrays = {"image_name": names.of_index("features", value.index), "features": value.tolist()}
    elif hasattr(value, "__len__") and getattr(value, "ndim", None) != 0:
        arrays = {"image_name": names.by_position("features", len(value)), "features": value}
    else:
        raise InputError(f"`features` needs a file, or a row for each image, not a {type(value).__name__}.")
    try:
        arrays |= _with_feature_names(arrays.get("features"))
        stored: dict[str, Any] = {
            key: np.asarray(one, str if key in ("image_name", "feature_names") else None)
            for key, one in arrays.items()
        }
    except ValueError:
        raise InputError("`features` is ragged: its rows need one length.") from None
    path = place.with_suffix(".npz")
    np.savez(path, **stored)
    return path


def _in_step(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The arrays of an `.npz` are paired by position, so pandas' own labels must not say otherwise."""
    images, rows = arrays.get("image_name"), arrays.get("features")
    if isinstance(rows, pd.DataFrame | pd.Series) and images is not None:
        same_index = isinstance(images, pd.Series) and images.index.equals(rows.index)
        same_names = list(map(str, images)) == list(map(str, rows.index))
        indexes = [one.index for one in (images, rows) if isinstance(one, pd.DataFrame | pd.Series)]
        untouched = all(not has_names(index) and index.is_monotonic_increasing for index in indexes)
        if not (same_index or same_names or untouched):
            raise InputError(
                "In `features`, image_name and the rows are not in one order. Give one data frame, with "
                "image_name as a column."
            )
    return dict(arrays)


def _with_feature_names(rows: Any) -> dict[str, Any]:
    """The arrays for rows whose values have names, and none for any other rows."""
    if isinstance(rows, Sequence) and rows and all(isinstance(row, Mapping | pd.Series) for row in rows):
        rows = pd.DataFrame([dict(row) for row in rows])
    if not isinstance(rows, pd.DataFrame) or isinstance(rows.columns, pd.RangeIndex):
        return {}
    return {"features": rows.to_numpy(), "feature_names": list(rows.columns)}
