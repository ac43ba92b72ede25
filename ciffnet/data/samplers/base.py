"""What every kind of batch has."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from ciffnet.config import Config
from ciffnet.data.batches import Batch, Rng, class_weights


@dataclass
class Sampler(ABC):
    """Draws epochs from the `rows` of `table`, as batches that have one shape in every epoch and fold.

    Attributes:
        uses_context: Whether the network takes each primary's siblings.
        one_extractor: Whether primary and context images pass through the same extractor.
        whole_patients: Whether it needs the records' own patients, and so has no use for `--extra`.
        cached_features: Whether its inputs are the vectors of the extractor as earlier stages left it.
        allows_mixup: Whether a primary may be blended with another.
    """

    rows: np.ndarray
    table: pd.DataFrame
    config: Config
    uses_context: bool = False
    one_extractor: bool = True

    whole_patients: ClassVar[bool] = False
    cached_features: ClassVar[bool] = False
    allows_mixup: ClassVar[bool] = False

    @property
    def labels(self) -> np.ndarray:
        """Of all the table's rows."""
        return np.asarray(self.table["target"])

    @property
    @abstractmethod
    def roles(self) -> dict[str, int]:
        """The roles whose rows must be loaded, and how many of each a batch has."""

    @property
    def class_weights(self) -> tuple[float, float]:
        return class_weights(self.labels[self.rows], self.config, sampled=True)

    @abstractmethod
    def draw(self, rng: Rng) -> list[Batch]:
        """One epoch."""
