"""Which siblings each lesion was judged beside, and how much each of them counted."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ciffnet.runs import folder, weights
from ciffnet.runs.folder import Run


class Attention(NamedTuple):
    """One lesion's."""

    siblings: np.ndarray  # their rows in the records, or a negative number for a place with no sibling
    weights: np.ndarray


Attended = dict[int, Attention]  # by the lesion's row in the records


def attended_by_row(rows: np.ndarray, siblings: np.ndarray, attention: np.ndarray) -> Attended:
    return {row: Attention(siblings[n], attention[n]) for n, row in enumerate(rows)}


def attended_in(run: Run, chosen: Mapping[int, int]) -> Attended:
    """What the chosen models stored when they scored their held-out images."""
    found: Attended = {}
    for fold, phase in chosen.items():
        stored = weights.load(run.phase(fold, phase) / folder.ATTENTION)
        found |= attended_by_row(stored["rows"], stored["siblings"], stored["weights"])
    return found
