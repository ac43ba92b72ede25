"""Which siblings a lesion is judged beside, when it is scored."""

import numpy as np

EMPTY = -1  # in an index: a slot with no image
BLACK = -2  # as a row number: the paper's black image, which is in no table
GOLDEN_PER_MILLE = 618  # Steps of this share of a ring spread most evenly, however few are taken.
_FEWER_SIBLINGS = (1, 2, 3, 5, 7)


def values_of(rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`values[rows]`, with zeros for the black image."""
    found = values[np.where(rows == BLACK, 0, rows)]
    found[rows == BLACK] = 0
    return np.asarray(found)


def patient_rows(patient: np.ndarray) -> list[np.ndarray]:
    """The positions of each patient's images."""
    order = np.argsort(patient, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(patient[order])) + 1)


def ring(
    patient: np.ndarray,
    lesion: np.ndarray,
    checksum: np.ndarray,
    count: int,
    tie_break: np.ndarray | None = None,
) -> np.ndarray:
    """Each image's context, as positions: the next `count` round its patient's ring, and EMPTY after them.

    The ring is the patient's distinct images in the order of their pixels' checksums, so it depends on
    neither names nor row order. Images of the same lesion are passed over. Of an image's copies, that with
    the lowest `tie_break` is in the ring.
    """
    patients = patient_rows(patient)
    index = np.full((len(patient), max(min(count, max(map(len, patients)) - 1), 1)), EMPTY, np.int32)
    for rows in patients:
        if tie_break is not None:
            rows = rows[np.argsort(tie_break[rows], kind="stable")]
        _, first, place = np.unique(checksum[rows], return_index=True, return_inverse=True)
        chosen = next_in_ring(rows[first], lesion, count)[place]
        index[rows, : chosen.shape[1]] = chosen
    return index


def ring_of_vectors(
    patient: np.ndarray,
    lesion: np.ndarray,
    checksum: np.ndarray,
    tie_break: np.ndarray,
    count: int,
    striding: bool = False,
) -> np.ndarray:
    """As `ring`, but equal vectors all stay in it, since they need not be copies.

    Each of them starts from the first, so that none's context rests on its place among them. Where a context
    ends among equal vectors, those with the lowest `tie_break` are in it. `striding` takes long steps round
    the ring, so that where many vectors are equal, a context is a fair sample and not one run of them.
    """
    patients = patient_rows(patient)
    index = np.full((len(patient), max(min(count, max(map(len, patients)) - 1), 1)), EMPTY, np.int32)
    for rows in patients:
        rows = rows[np.lexsort((tie_break[rows], checksum[rows]))]
        starts = np.searchsorted(checksum[rows], checksum[rows])
        chosen = next_in_ring(rows, lesion, count, starts, striding)
        index[rows, : chosen.shape[1]] = chosen
    return index


def next_in_ring(
    rows: np.ndarray, lesion: np.ndarray, count: int, starts: np.ndarray | None = None, striding: bool = False
) -> np.ndarray:
    """For each of `rows`, up to `count` of those after it, round the end, that show another lesion.

    `starts` has the place from which each looks, if not its own.
    """
    # Walking round the ring past a lesion's own images would take quadratic time where one lesion has many.
    # So the other lesions' images are numbered round the ring, and those numbers are turned into places.
    size = len(rows)
    steps = np.arange(min(count, size - 1))
    places = np.argsort(lesion[rows], kind="stable")  # Each array below follows this order, lesion by lesion.
    lesions = lesion[rows[places]]
    first_own = np.searchsorted(lesions, lesions)
    own_images = np.searchsorted(lesions, lesions, side="right") - first_own
    other_images = (size - own_images)[:, None]
    others_before = places - (np.arange(size) - first_own)
    offset = first_own * (size + 1)  # This keeps the lesions apart, so that one search serves them all.
    start = places if starts is None else starts[places]
    first_wanted = start - (np.searchsorted(offset + places, offset + start) - first_own)
    ahead = (steps + 1) * _strides(other_images) if striding else steps
    wanted = (first_wanted[:, None] + ahead) % np.maximum(other_images, 1)
    # A number's place is that number, plus the lesion's own images that come before it.
    own_before = np.searchsorted(offset + others_before, offset[:, None] + wanted, side="right")
    own_before -= first_own[:, None]
    chosen = np.empty_like(wanted)
    chosen[places] = np.where(steps < other_images, rows[(wanted + own_before) % size], EMPTY)
    return chosen


def _strides(lengths: np.ndarray) -> np.ndarray:
    """For each ring, the first step from its golden section up that visits every place before any twice."""
    strides = lengths * GOLDEN_PER_MILLE // 1000
    while (repeating := (np.gcd(strides, lengths) != 1) & (lengths > 1)).any():
        strides = strides + repeating
    return strides


def first_allowed(candidates: np.ndarray, allowed: np.ndarray, count: int) -> np.ndarray:
    """The first `count` allowed candidates of each row, with EMPTY for any that are lacking."""
    order = np.argsort(~allowed, axis=1, kind="stable")[:, :count]
    return np.take_along_axis(np.where(allowed, candidates, EMPTY), order, axis=1)


def fewer_siblings(context: int) -> list[int]:
    """The smaller contexts with which a run also scores its held-out lesions."""
    return [count for count in _FEWER_SIBLINGS if count < context]


def other_contexts(
    index: np.ndarray, patient: np.ndarray, checksum: np.ndarray, context: int, seed: int
) -> dict[str, np.ndarray]:
    """By name, the contexts that show what a model relies on: none, another patient's, and fewer siblings."""
    return {
        "masked": np.full_like(index[:, :1], EMPTY),
        "swapped": from_other_patients(index, patient, checksum, seed),
        **{f"context_{n}": index[:, :n] for n in fewer_siblings(context)},
    }


def from_other_patients(
    index: np.ndarray, patient: np.ndarray, checksum: np.ndarray, seed: int
) -> np.ndarray:
    """A control: as many context images as each lesion had, but those of one other patient.

    The donor is the next patient in size, so that few images repeat. The draw follows the images'
    checksums, and so rests on no name.
    """
    rng = np.random.default_rng(seed)
    patients = [rows[np.argsort(checksum[rows], kind="stable")] for rows in patient_rows(patient)]
    patients.sort(key=lambda rows: checksum[rows].tolist())
    if len(patients) < 2:
        return np.full_like(index, EMPTY)
    by_size = sorted((patients[n] for n in rng.permutation(len(patients))), key=len)
    swapped = index.copy()
    for rows, donor in zip(by_size, [*by_size[1:], by_size[-2]], strict=True):
        steps = np.arange(len(rows))[:, None] + np.arange(index.shape[1])
        swapped[rows] = np.where(index[rows] == EMPTY, EMPTY, rng.permutation(donor)[steps % len(donor)])
    return swapped
