"""Interleaved timing, and the patients that are timed."""

import resource
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

Work = Callable[[], float]  # does some work, and returns how many lesions that was
Row = dict[str, Any]


@dataclass(frozen=True)
class Setup:
    scratch: Path
    table: Path | None
    originals: Path | None
    quick: bool
    backbone: str = "efficientnet-b0"
    size: int = 224
    turns: int = 3
    pytorch: str | None = None  # An interpreter that has torch and timm.
    stored_images: int = 200  # Whole patients with about so many images are generated, and scored.
    run: Path | None = None  # It has five folds of `b0_frozen`.

    @property
    def repeats(self) -> int:
        return 1 if self.quick else self.turns

    def patient_sizes(self) -> np.ndarray:
        """ISIC 2020's, in random order; without its table, a log-normal of about the same mean."""
        rng = np.random.default_rng(0)
        if self.table:
            return rng.permutation(pd.read_csv(self.table).groupby("patient_id").size().to_numpy())
        return np.clip(rng.lognormal(2.4, 0.9, 2056).round().astype(int), 2, 115)


def peak_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def race(makers: Mapping[str, Callable[[], Work]], repeats: int) -> Row:
    """Lesions per second of each contender, taking turns after one untimed turn each.

    The first is ours. It is built first, so that its peak memory is its own.
    """
    works, memory = {}, []
    for name, make in makers.items():
        works[name] = make()
        works[name]()
        memory.append(peak_gb())
    rates: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(repeats):
        for name, work in works.items():
            started = time.perf_counter()
            lesions = work()
            rates[name].append(lesions / (time.perf_counter() - started))
    return {"lesions_per_second": rates, "our_peak_gb": memory[0]}


def ratio(row: Row, faster: str, slower: str) -> dict[str, float]:
    each = np.divide(row["lesions_per_second"][faster], row["lesions_per_second"][slower])
    return {"median": float(np.median(each)), "low": float(each.min()), "high": float(each.max())}
