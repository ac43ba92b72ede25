"""The estimate of a whole command's time, on a clock that the test moves."""

from types import SimpleNamespace

import numpy as np
import pytest

from ciffnet.config import Config
from ciffnet.data.splits import Split
from ciffnet.training import forecast


@pytest.mark.parametrize(
    ("seconds", "accelerators", "words"),
    [
        (1, [], "training run takes about 0:50:00 in all."),
        (60, [], "2.1 days in all. On a CPU, a new --run with --config b0_frozen"),
        (60, ["GPU"], "2.1 days in all.\n"),
    ],
)
def test_it_counts_every_unfinished_fold_and_names_a_recipe_past_a_day(
    seconds, accelerators, words, monkeypatch, capsys
):
    """Three of four folds are left, each with ten epochs of 100 batches."""
    rows, now = np.arange(3200), [0]
    run = SimpleNamespace(path="run", config=Config(epochs=(10, 1, 1)), phases=range(1, 4))
    run.summary = lambda fold, phase: None if fold else {"epochs": 10}
    splits = dict.fromkeys(range(4), Split(rows, rows, rows[:0], rows[:0], "train", ()))
    step = SimpleNamespace(
        memory_plan=True, roles={"primary": 32}, engine=SimpleNamespace(accelerators=accelerators)
    )
    monkeypatch.setattr(forecast, "time", SimpleNamespace(monotonic=lambda: now[0]))
    estimate = forecast.Forecast(run, splits, 1, False)
    for batch in range(6):
        now[0] += seconds if batch else 500  # The first batch compiles the step.
        estimate.count(step, 1)
    shown = capsys.readouterr().err
    assert words in shown and shown.count("At this speed") == 1
