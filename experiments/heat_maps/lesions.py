"""A fold's held-out lesions with their masks, as stored and moved off the centre."""

import io
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from experiments.heat_maps.measures import corner, is_off_centre, resized
from tfrecords_tools._support.errors import InputError
from tfrecords_tools.records import Records

Part = Literal["choice", "report"]


class Lesions(NamedTuple):
    rows: np.ndarray
    positive: np.ndarray
    images: np.ndarray
    masks: np.ndarray


def held_out(
    records: Records, fold: int, part: Part, count: int, moved: bool, size: int, side: int
) -> Lesions:
    """At most `count` of each class. A third of the patients serve the choice of a method, and no report.

    A lesion is `moved` by a crop at a random corner, among those that leave it off the centre. One that is
    too large for any is left out.
    """
    rng, rows = np.random.default_rng(0), records.rows
    rows = rows[(rows["fold"] == fold) & (rows["mask_hash"] != "")]
    if rows.empty:
        raise InputError(f"Fold {fold} of {records.path} has no masks. Prepare the records with --masks.")
    for_choice = rows["patient_id"].isin(rng.permutation(rows["patient_id"].unique())[::3])
    rows = rows[for_choice if part == "choice" else ~for_choice].sample(frac=1, random_state=0)
    found: dict[int, list[tuple[int, bool, np.ndarray, np.ndarray]]] = {1: [], 0: []}
    for row, target in zip(rows.index, rows["target"], strict=True):
        if len(found[target]) == count:
            continue
        image = np.asarray(Image.open(io.BytesIO(records.jpeg(row))).convert("RGB"))
        mask = resized(np.asarray(Image.open(io.BytesIO(records.mask(row)))), len(image))
        if moved:
            corners = [n for n in range(4) if is_off_centre(corner(mask, n) > 127)]
            if not corners:
                continue
            chosen = rng.choice(corners)
            image, mask = corner(image, chosen), corner(mask, chosen)
        found[target].append((row, target == 1, resized(image, size), resized(mask, side) > 127))
    if min(map(len, found.values())) < 2:
        raise InputError(
            f"Fold {fold} of {records.path} has too few lesions of one class. Use larger records."
        )
    return Lesions(*map(np.array, zip(*found[1], *found[0], strict=True)))
