"""The large recipes within `memory_gb`. Each phase is a row, so that its process's peak is its own."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ciffnet.config import read_settings
from experiments.benchmark.ours import Ours
from experiments.benchmark.timing import Row, Setup, race, ratio

_RECIPES = {
    "default": {"backbone": "efficientnet-b3", "memory_gb": 10},
    "b5": read_settings(Path("paper_b5")) | {"memory_gb": 14},
}
_BATCH_THAT_FITS = {1: 12, 3: 4}  # with the plain step, in about 10 GB


def measure(name: str, setup: Setup) -> Row:
    """The default recipe also races the plain step, in images per second through the backbone."""
    recipe, _, number = name.partition("_phase")
    settings, phase = _RECIPES[recipe] | {"weights": "none"}, int(number)
    ours = Ours(
        replace(setup, scratch=setup.scratch / name, size=384, quick=True, stored_images=100), settings
    )
    if phase == 2:
        makers = {"ours": lambda: ours.second_phase(lesions=8, epochs=1)}
    else:
        makers = {"ours": lambda: ours.training(phase, 1, per_image=True)}
    if recipe != "default" or phase == 2:
        return {"figures": {f"{name}_peak_gb": race(makers, 0)["our_peak_gb"]}}
    plain: dict[str, Any] = {"batch_size": _BATCH_THAT_FITS[phase], "memory_gb": 1000}
    row = race(makers | {"plain": lambda: ours.training(phase, 1, per_image=True, **plain)}, setup.repeats)
    return row | {"ratios": {name: ratio(row, "ours", "plain")}}
