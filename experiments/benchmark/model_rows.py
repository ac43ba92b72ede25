"""The rows that run a model or its input. Each gives its ratios by name."""

from dataclasses import replace

import tensorflow as tf

from ciffnet.models.builders import new_network
from ciffnet_support.terminal import note
from experiments.benchmark import cached, keras_baselines
from experiments.benchmark.ours import Ours
from experiments.benchmark.pytorch import against_pytorch, race_with_pytorch
from experiments.benchmark.timing import Row, Setup, race, ratio


def _on_one_device(setup: Setup) -> Setup:
    if setup.pytorch and tf.config.get_visible_devices("GPU"):
        note("The ratio against PyTorch is left out: that baseline runs on the CPU, and ours on a GPU.")
        return replace(setup, pytorch=None)
    return setup


def phase1(setup: Setup) -> Row:
    ours, steps = Ours(setup), 2
    makers = {
        "ours": lambda: ours.training(1, steps),
        "keras": lambda: keras_baselines.keras_fit(new_network(1, ours.settings), ours.records, steps),
        "bare": lambda: ours.training(1, steps, bare=True),
    }
    batch = ours.config.batch_size
    row = race_with_pytorch(makers, _on_one_device(setup), "train", batch, steps * batch)
    ratios = {"phase1": ratio(row, "ours", "keras"), "phase1_limit": ratio(row, "bare", "keras")}
    return row | {"ratios": ratios | against_pytorch(row, "phase1", "ours")}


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
    batch, images = ours.config.batch_size, len(ours.records)
    row = _with_costs("predict", race_with_pytorch(makers, _on_one_device(setup), "predict", batch, images))
    return row | {"ratios": row["ratios"] | against_pytorch(row, "predict", "single")}


def _with_costs(name: str, row: Row) -> Row:
    costs = {
        f"{name}_cost": ratio(row, "single", "ours"),
        f"{name}_shared_cost": ratio(row, "single", "shared"),
    }
    return row | {"ratios": {name: ratio(row, "ours", "literal"), **costs}}


def input(setup: Setup) -> Row:
    ours, steps = Ours(setup), 20 if setup.quick else 60
    makers = {
        "ours": lambda: ours.input(steps),
        "keras": lambda: keras_baselines.input_only(ours.records, ours.config, steps, True),
        "decoding": lambda: keras_baselines.input_only(ours.records, ours.config, steps, False),
    }
    row = race(makers, setup.repeats)
    return row | {
        "ratios": {"input": ratio(row, "ours", "keras"), "input_limit": ratio(row, "decoding", "keras")}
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
