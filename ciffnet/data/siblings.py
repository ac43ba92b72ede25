"""Which siblings a lesion is judged beside when it is scored.

A lesion gets all its patient's other lesions, up to a limit. Beyond the limit it gets an even sample of them,
taken along their order of brightness or, for vectors, of a fixed weighted sum. So the choice depends on
neither names nor row order, and saving an image again hardly ever changes it.
"""

from dataclasses import dataclass

import numpy as np

EMPTY = -1  # in an index: a slot with no image
BLACK = -2  # as a row number: the paper's black image, which is in no table
_FEWER_SIBLINGS = (1, 2, 3, 5, 7, 10)


def values_of(rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return `values[rows]`, with zeros for the black image."""
    found = values[np.where(rows == BLACK, 0, rows)]
    found[rows == BLACK] = 0
    return np.asarray(found)


def patient_rows(patient: np.ndarray) -> list[np.ndarray]:
    """Return the positions of each patient's images."""
    order = np.argsort(patient, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(patient[order])) + 1)


def sorting_weights(count: int) -> np.ndarray:
    """Return fixed weights, under which vectors that differ have different sums."""
    return np.random.default_rng(0).uniform(1, 2, count)


def weighted_sums(vectors: np.ndarray) -> np.ndarray:
    return np.asarray((vectors * sorting_weights(vectors.shape[1])).sum(axis=1))


def fewer_siblings(limit: int) -> list[int]:
    """Return the smaller limits with which a run also scores its held-out lesions."""
    return [count for count in _FEWER_SIBLINGS if count < limit]


@dataclass(frozen=True)
class Siblings:
    """The images of some whole patients. The indices that it gives hold positions among them.

    Attributes:
        patient: Each image's patient.
        lesion: Each image's lesion. Images of one lesion are never each other's siblings.
        keys: What orders the images by their content.
        metadata: The model's other inputs, which order images that have the same key.
        merge_copies: Whether images with the same key count once. Equal vectors need not be copies.
    """

    patient: np.ndarray
    lesion: np.ndarray
    keys: np.ndarray
    metadata: np.ndarray
    merge_copies: bool

    def index(self, limit: int) -> np.ndarray:
        """Return up to `limit` siblings for each image, with EMPTY in the other slots."""
        patients = self._patients_in_order()
        index = np.full((len(self.patient), max(min(limit, max(map(len, patients)) - 1), 1)), EMPTY, np.int32)
        for rows in (one for one in patients if len(one) > 1 and limit):
            candidates, own_place = rows, np.arange(len(rows))
            if self.merge_copies:
                _, first, own_place = np.unique(self.keys[rows], return_index=True, return_inverse=True)
                candidates = rows[first]
            places = _even_sample(len(candidates) - 1, limit)
            index[rows, : len(places)] = candidates[places + (places >= own_place[:, None])]
            lesions, images = np.unique(self.lesion[rows], return_counts=True)
            for lesion in lesions[images > 1]:
                others = candidates[self.lesion[candidates] != lesion]
                chosen, own = others[_even_sample(len(others), limit)], rows[self.lesion[rows] == lesion]
                index[own], index[own, : len(chosen)] = EMPTY, chosen
        return index

    def controls(self, limit: int, seed: int) -> dict[str, np.ndarray]:
        """Return indices that show what a model relies on: no siblings, another patient's, and fewer."""
        index = self.index(limit)
        return {
            "masked": np.full_like(index[:, :1], EMPTY),
            "swapped": self._from_other_patients(index, seed),
            **{f"context_{count}": self.index(count) for count in fewer_siblings(limit)},
        }

    def _patients_in_order(self) -> list[np.ndarray]:
        order = np.lexsort((weighted_sums(self.metadata), self.keys))
        return [order[places] for places in patient_rows(self.patient[order])]

    def _from_other_patients(self, index: np.ndarray, seed: int) -> np.ndarray:
        """Give each lesion as many context images as it had, but those of one other patient.

        The donor is the next patient in size, so that few images repeat. The draw depends on no name.
        """
        rng, sums = np.random.default_rng(seed), weighted_sums(self.metadata)
        patients = sorted(
            self._patients_in_order(), key=lambda own: (self.keys[own].tolist(), sums[own].tolist())
        )
        if len(patients) < 2:
            return np.full_like(index, EMPTY)
        by_size = sorted((patients[n] for n in rng.permutation(len(patients))), key=len)
        swapped = index.copy()
        for rows, donor in zip(by_size, [*by_size[1:], by_size[-2]], strict=True):
            steps = np.arange(len(rows))[:, None] + np.arange(index.shape[1])
            swapped[rows] = np.where(index[rows] == EMPTY, EMPTY, rng.permutation(donor)[steps % len(donor)])
        return swapped


def _even_sample(count: int, limit: int) -> np.ndarray:
    """Return all of `range(count)` or, if that exceeds `limit`, the middles of `limit` equal parts."""
    taken = min(count, limit)
    return (2 * np.arange(taken) + 1) * count // (2 * max(taken, 1))
