"""Which siblings a lesion is judged beside, when it is scored."""

import numpy as np

EMPTY = -1  # in an index: a slot with no image
BLACK = -1  # as a row number: the paper's black image
_FEWER_SIBLINGS = (1, 2, 3, 5, 7)


def patient_rows(patient: np.ndarray) -> list[np.ndarray]:
    """The positions of each patient's images."""
    order = np.argsort(patient, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(patient[order])) + 1)


def ring(patient: np.ndarray, lesion: np.ndarray, checksum: np.ndarray, count: int) -> np.ndarray:
    """Each image's context, as positions: the next `count` round its patient's ring, and EMPTY after them.

    The ring is the patient's distinct images in the order of their pixels' checksums, so it depends on
    neither names nor row order. Images of the same lesion are passed over.
    """
    patients = patient_rows(patient)
    index = np.full((len(patient), max(min(count, max(map(len, patients)) - 1), 1)), EMPTY, np.int32)
    for rows in patients:
        _, first, place = np.unique(checksum[rows], return_index=True, return_inverse=True)
        chosen = next_in_ring(rows[first], lesion, count)[place]
        index[rows, : chosen.shape[1]] = chosen
    return index


def next_in_ring(rows: np.ndarray, lesion: np.ndarray, count: int) -> np.ndarray:
    """For each of `rows`, up to `count` of those after it, round the end, that show another lesion."""
    size, steps = len(rows), np.arange(min(count, len(rows) - 1))
    order = np.argsort(lesion[rows], kind="stable")
    lesions = lesion[rows[order]]
    start, end = np.searchsorted(lesions, lesions), np.searchsorted(lesions, lesions, side="right")
    # For one lesion, number the images of all the others round the ring. An image that comes after `passed`
    # of them wants the numbers from `passed` on, so no image of its own lesion is ever looked at.
    others, passed = (size - (end - start))[:, None], order - (np.arange(size) - start)
    wanted = (passed[:, None] + steps) % np.maximum(others, 1)
    # A number's place in the ring is that number, plus the lesion's own images that come before it.
    offset = start * (size + 1)
    own_before = np.searchsorted(offset + passed, offset[:, None] + wanted, side="right") - start[:, None]
    chosen = np.empty_like(wanted)
    chosen[order] = np.where(steps < others, rows[(wanted + own_before) % size], EMPTY)
    return chosen


def first_allowed(candidates: np.ndarray, allowed: np.ndarray, count: int) -> np.ndarray:
    """The first `count` allowed candidates of each row, with EMPTY for any that are lacking."""
    order = np.argsort(~allowed, axis=1, kind="stable")[:, :count]
    return np.take_along_axis(np.where(allowed, candidates, EMPTY), order, axis=1)


def other_contexts(index: np.ndarray, patient: np.ndarray, context: int, seed: int) -> dict[str, np.ndarray]:
    """By name, the contexts that show what a model relies on: none, another patient's, and fewer siblings."""
    return {
        "masked": np.full_like(index[:, :1], EMPTY),
        "swapped": from_other_patients(index, patient, seed),
        **{f"context_{n}": index[:, :n] for n in _FEWER_SIBLINGS if n < context},
    }


def from_other_patients(index: np.ndarray, patient: np.ndarray, seed: int) -> np.ndarray:
    """A control: as many context images as each lesion had, but those of one other patient.

    The donor is the next patient in size, so that few images repeat.
    """
    rng = np.random.default_rng(seed)
    patients = patient_rows(patient)
    if len(patients) < 2:
        return np.full_like(index, EMPTY)
    by_size = sorted((patients[n] for n in rng.permutation(len(patients))), key=len)
    swapped = index.copy()
    for rows, donor in zip(by_size, [*by_size[1:], by_size[-2]], strict=True):
        steps = np.arange(len(rows))[:, None] + np.arange(index.shape[1])
        swapped[rows] = np.where(index[rows] == EMPTY, EMPTY, rng.permutation(donor)[steps % len(donor)])
    return swapped
