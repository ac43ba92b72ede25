"""The rows that run a model or its input. Each gives its ratios by name."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import median

import numpy as np
from joblib import cpu_count

from ciffnet import backend
from ciffnet.checks.image_check import ImageCheck
from ciffnet.checks.image_profile import SAMPLE, ImageProfile, PixelProfile
from ciffnet.checks.image_quality import LARGEST_SIDE, measure_quality
from ciffnet.data.loading import decode_jpeg
from ciffnet.data.splits import all_rows
from ciffnet.models.builders import new_network
from experiments.benchmark.ours import Ours
from experiments.benchmark.pytorch import against_pytorch, race_with_pytorch
from experiments.benchmark.timing import Row, Setup, peak_gb, race, ratio
from tfrecords_tools._support.messages import logger

_ON_TENSORFLOW = backend.load() == "tensorflow"
if _ON_TENSORFLOW:  # These baselines are written for it. Under JAX, PyTorch is the only one.
    from experiments.benchmark import cached, keras_baselines


def _on_one_device(setup: Setup) -> Setup:
    if setup.pytorch and backend.start().accelerators:
        logger.info(
            "The ratio against PyTorch is left out, since it runs on the CPU. See experiments.accelerator."
        )
        return replace(setup, pytorch=None)
    return setup


def phase1(setup: Setup) -> Row:
    ours, steps = Ours(setup), 2
    makers = {"ours": lambda: ours.training(1, steps)}
    if _ON_TENSORFLOW:
        makers["keras"] = lambda: keras_baselines.keras_fit(
            new_network(1, ours.settings), ours.records, steps
        )
        makers["bare"] = lambda: ours.training(1, steps, bare=True)
    batch = ours.config.batch_size
    row = race_with_pytorch(makers, _on_one_device(setup), "train", batch, steps * batch)
    ratios = against_pytorch(row, "phase1", "ours")
    if _ON_TENSORFLOW:
        ratios |= {"phase1": ratio(row, "ours", "keras"), "phase1_limit": ratio(row, "bare", "keras")}
    return row | {"ratios": ratios}


def phase2(setup: Setup) -> Row:
    ours = Ours(setup)
    makers = {
        "ours": ours.second_phase,
        "literal": lambda: keras_baselines.literal(new_network(2, ours.settings), ours.records, 2, 3),
        "cached": lambda: cached.plain_phase(ours, new_network(2, ours.settings)),
    }
    row = race(makers, setup.repeats)
    loops = race(cached.loops(ours, 256 if setup.quick else 2048), setup.repeats)
    row["lesions_per_second"] |= loops["lesions_per_second"]
    ratios = {
        "phase2": ratio(row, "ours", "literal"),
        "phase2_cached": ratio(row, "ours", "cached"),
        "phase2_loop": ratio(row, "our_loop", "plain_loop"),
    }
    return row | {"ratios": ratios}


def phase3(setup: Setup) -> Row:
    ours, steps = Ours(setup), 1 if setup.quick else 3
    makers = {
        "ours": lambda: ours.training(3, steps),
        "literal": lambda: keras_baselines.literal(new_network(3, ours.settings), ours.records, 3, 2 * steps),
        "single": lambda: ours.training(3, steps + 1, cff=False, ccff=False),
        "shared": lambda: ours.training(3, steps + 1, shared_extractor=True),
    }
    return _with_costs("phase3", race(makers, setup.repeats))


def predict(setup: Setup) -> Row:
    ours = Ours(setup)
    makers = {
        "ours": lambda: ours.prediction(3),
        "literal": lambda: keras_baselines.literal(new_network(3, ours.settings), ours.records, 0, 3),
        "single": lambda: ours.prediction(1),
        "shared": lambda: ours.prediction(3, shared_extractor=True),
    }
    if not _ON_TENSORFLOW:
        makers = {"single": makers["single"]}
    batch, images = ours.config.batch_size, len(ours.records)
    row = race_with_pytorch(makers, _on_one_device(setup), "predict", batch, images)
    if _ON_TENSORFLOW:
        row = _with_costs("predict", row)
    return row | {"ratios": row.get("ratios", {}) | against_pytorch(row, "predict", "single")}


def check(setup: Setup) -> Row:
    """The check of each image, as a share of the CPU time of the cheapest prediction: one network's.

    A difference between two timings would be lost in their noise, so the check's own calls are timed.
    """
    ensemble = Ours(setup).ensemble(1)
    records, rows = ensemble.records, np.arange(len(ensemble.records))
    side, images = min(LARGEST_SIDE, setup.size), [decode_jpeg(records.jpeg(row)) for row in rows.tolist()]
    [vectors] = ensemble.score(rows, 0).vectors
    sample = np.resize(rows, SAMPLE)  # Rows are repeated, so that the profile has its full size.
    table = all_rows(records, []).iloc[sample]
    pixels = PixelProfile.of(side, [measure_quality(images[row], side) for row in sample], table, setup.size)
    profile, shares = ImageProfile.of(pixels, vectors[sample], table, 0), []
    for _ in range(setup.repeats):
        started = time.process_time()
        ensemble.probabilities(0)
        scored = time.process_time()
        checking = ImageCheck([profile], records)
        for row, image in enumerate(images):
            checking.measure(row, image)
        checking.add(rows, [vectors])
        checking.warnings()
        shares.append(100 * (time.process_time() - scored) / (scored - started))
    percent = {"median": float(np.median(shares)), "low": min(shares), "high": max(shares)}
    return {"ratios": {"check_percent": percent}, "our_peak_gb": peak_gb()}


def _with_costs(name: str, row: Row) -> Row:
    costs = {
        f"{name}_cost": ratio(row, "single", "ours"),
        f"{name}_shared_cost": ratio(row, "single", "shared"),
    }
    return row | {"ratios": {name: ratio(row, "ours", "literal"), **costs}}


def input(setup: Setup) -> Row:
    ours, steps = Ours(setup), 20 if setup.quick else 60
    makers = {
        "ours": lambda: ours.input(steps, warped=True),
        "keras": lambda: keras_baselines.input_only(ours.records, ours.config, steps, True),
        "decoding": lambda: keras_baselines.input_only(ours.records, ours.config, steps, False),
    }
    row = race(makers, setup.repeats)
    return row | {
        "ratios": {"input": ratio(row, "ours", "keras"), "input_limit": ratio(row, "decoding", "keras")}
    }


def loader(setup: Setup) -> Row:
    """What the host must do for an accelerator, at 384 px, against decoding JPEGs that are in memory."""
    ours, steps = Ours(replace(setup, scratch=setup.scratch / "loader", size=384)), 20 if setup.quick else 100
    stored = [ours.records.jpeg(row) for row in range(len(ours.records))]
    batches = [[stored[row % len(stored)] for row in batch["primary"]] for batch in ours.plan(steps)]
    threads = ours.engine.loader_threads

    def decoding() -> float:
        with ThreadPoolExecutor(threads) as pool:
            return sum(pool.map(lambda jpegs: sum(decode_jpeg(jpeg).size > 0 for jpeg in jpegs), batches))

    row = race({"ours": lambda: ours.input(steps, warped=False), "decoding": lambda: decoding}, setup.repeats)
    per_core = median(row["lesions_per_second"]["ours"]) / min(threads, cpu_count())
    return row | {
        "ratios": {"loader": ratio(row, "ours", "decoding")},
        "figures": {"loader_per_core": per_core},
    }


def options(setup: Setup) -> Row:
    ours = Ours(setup)
    makers = {
        "plain": lambda: ours.training(1, 2),
        "xla": lambda: ours.training(1, 1, xla=True),
        "bfloat16": lambda: ours.training(1, 2, precision="mixed_bfloat16"),
    }
    row = race(makers, setup.repeats)
    return row | {"ratios": {name: ratio(row, name, "plain") for name in ("xla", "bfloat16")}}
