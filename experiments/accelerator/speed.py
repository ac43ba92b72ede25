"""The rows that time the default recipe. Each counts its input, and races the peer where it has one."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from ciffnet.data.loading import load_ahead
from experiments.accelerator import peer
from experiments.benchmark.ours import Ours, Training
from experiments.benchmark.timing import Row, Setup, Work, peak_gb, race, ratio

_TURN_SECONDS = 10


class Contender(NamedTuple):
    take: Callable[[int], object]  # takes so many steps, and waits for the last
    images_per_step: float
    trial_steps: int = 8  # enough to tell how long one takes


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _turn(contender: Contender, quick: bool) -> Work:
    """As many steps as fill a turn, so that a slow card takes no longer than a fast one."""
    steps = 1
    if not quick:  # A difference of two trials leaves out what each call costs, however many steps it has.
        short, long = (_seconds(partial(contender.take, n * contender.trial_steps)) for n in (1, 3))
        each = max(long - short, long / 10) / (2 * contender.trial_steps)
        steps = max(round(_TURN_SECONDS / each), 1)

    def work() -> float:
        contender.take(steps)
        return steps * contender.images_per_step

    return work


def _measure(ours: Ours, contenders: Mapping[str, Contender], rival: peer.Peer | None = None) -> Row:
    """Time the contenders. `ours` loads its input, and `bare` reuses a batch that is on the devices."""
    first, second = (_seconds(lambda: contenders["ours"].take(1)) for _ in range(2))
    contenders["bare"].take(1)
    peak = ours.engine.peak_device_gb() if ours.engine.accelerators else peak_gb()
    if rival:
        contenders = {**contenders, "peer": Contender(rival.take, ours.config.batch_size)}
    for contender in contenders.values():  # All have compiled before any is timed.
        contender.take(1)
    makers = {name: partial(_turn, one, ours.setup.quick) for name, one in contenders.items()}
    row = race(makers, ours.setup.repeats)
    figures = {
        "images_per_second": median(row["lesions_per_second"]["ours"]),
        "waiting_share": max(1 - ratio(row, "ours", "bare")["median"], 0),
        "peak_gb": peak,
        "compile_seconds": max(first - second, 0),
    }
    result: Row = {"figures": figures, "images_per_second": row["lesions_per_second"], "ratios": {}}
    if rival:
        result["peer"] = rival.facts
        figures["peer_images_per_second"] = median(row["lesions_per_second"]["peer"])
        # A ratio means something only if both ran on the same single device.
        if (rival.facts["device"] == "cuda") == bool(ours.engine.accelerators) and ours.engine.replicas == 1:
            result["ratios"]["over_peer"] = ratio(row, "ours", "peer")
    if "phase1" in contenders:
        result["ratios"]["time_over_phase1"] = ratio(row, "phase1", "ours")
    return result


def _fed_and_bare(training: Training) -> dict[str, Contender]:
    each = training.lesions_per_step
    return {"ours": Contender(training.fed, each), "bare": Contender(training.bare, each)}


def _ours(setup: Setup, precision: str, **settings: Any) -> Ours:
    if setup.quick:
        settings |= {"batch_size": 8, "width": 16}
    return Ours(setup, {"precision": precision, **settings})


def phase1(setup: Setup, precision: str) -> Row:
    ours = _ours(setup, precision)
    with peer.started(setup.pytorch, "train", ours.config) as rival:
        return _measure(ours, _fed_and_bare(ours.on_images(1)), rival)


def phase2(setup: Setup, precision: str) -> Row:
    """On random features. Building their cache is a prediction of each view."""
    ours = _ours(setup, precision)
    network, rows = ours.network(2), ours.rows[:256] if setup.quick else ours.rows
    features = ours.rng.random((ours.config.views, len(rows), network.feature_size), np.float32)
    return _measure(ours, _fed_and_bare(ours.on_features(network, rows, features)))


def phase3(setup: Setup, precision: str) -> Row:
    ours = _ours(setup, precision)
    return _measure(ours, _fed_and_bare(ours.on_images(3)))


def shared(setup: Setup, precision: str) -> Row:
    """Phase 3 with a shared extractor, beside phase 1."""
    ours = _ours(setup, precision)
    contenders = _fed_and_bare(ours.on_images(3, shared_extractor=True))
    return _measure(ours, contenders | {"phase1": _fed_and_bare(ours.on_images(1))["ours"]})


def predict(setup: Setup, precision: str) -> Row:
    """The single-image model, from stored JPEGs to probabilities. One step scores all the records."""
    ours = _ours(setup, precision)
    with peer.started(setup.pytorch, "predict", ours.config) as rival:
        ensemble, engine, size = ours.ensemble(1), ours.engine, ours.config.batch_size
        extractor = ensemble.predictor.extractor(ensemble.networks[0], "primary")
        plain = {"primary": np.arange(size), "primary_view": np.zeros(size, int)}
        [batch] = load_ahead([plain], ours.source, ["primary"], engine)

        def fed(steps: int) -> None:
            for _ in range(steps):
                ensemble.probabilities(0)

        def bare(steps: int) -> None:
            engine.fetch([extractor(engine.inputs(batch)) for _ in range(steps)][-1])

        contenders = {"ours": Contender(fed, len(ours.records), 1), "bare": Contender(bare, size)}
        return _measure(ours, contenders, rival)
