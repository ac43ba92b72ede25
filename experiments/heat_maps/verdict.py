"""The rule by which heat maps earn their place on a page.

A method must have no `misses`. Its maps must also change when the classifier's weights are shuffled, to a
rank correlation under 0.5, or they show the lesion and not the reason for its score.
"""

from typing import NamedTuple

import numpy as np
from scipy.stats import sem, t

# Darkness all but outlines a lesion, and a map of evidence need not fill the outline. So it is a rival only
# where the question is what the score rests on.
RIVALS = {
    "share": ("blob", "random"),
    "pointing": ("blob", "random"),
    "deletion": ("blob", "random", "darkness"),
}


class Scores(NamedTuple):
    of: dict[str, dict[str, np.ndarray]]  # by map and then by measure, a value for each lesion
    positive: dict[str, np.ndarray]  # by measure, since not every lesion can be moved

    def gains(self, method: str, rival: str, measure: str) -> np.ndarray:
        return np.asarray(self.of[method][measure] - self.of[rival][measure])


def interval(values: np.ndarray) -> tuple[float, float]:
    """Student's 95% interval of the mean."""
    reach = t.ppf(0.975, len(values) - 1) * sem(values)
    return values.mean() - reach, values.mean() + reach


def misses(scores: Scores, method: str) -> list[str]:
    """The rivals that a method does not beat.

    It beats one if the interval of its gain on all lesions is above 0, and it gains on the positives too.
    """
    missed = []
    for measure, rivals in RIVALS.items():
        for rival in rivals:
            gains = scores.gains(method, rival, measure)
            if not (interval(gains)[0] > 0 and gains[scores.positive[measure]].mean() > 0):
                missed.append(f"{rival} in {measure}")
    return missed
