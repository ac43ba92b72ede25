"""The one quadratic programme behind every linear and spherical model here."""

from typing import NamedTuple

import numpy as np


class Programme(NamedTuple):
    """Minimise ½ Σ curvature·z² + linear·z + Σ_i cost_i · max(0, max over rows j of group i: a_j·z + b_j).

    Group i has the next `sizes[i]` rows of `a` and `b`. At most one curvature may be 0.
    """

    curvature: np.ndarray
    linear: np.ndarray
    a: np.ndarray
    b: np.ndarray
    cost: np.ndarray
    sizes: np.ndarray

    def maxima(self, values: np.ndarray) -> np.ndarray:
        """From a value for each row, the highest of each group, or 0 if that is higher."""
        starts = np.cumsum(self.sizes) - self.sizes
        return np.maximum(np.maximum.reduceat(values, starts), 0)
