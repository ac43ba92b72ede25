"""The rows that run a model or its input. Each gives its ratios by name."""

from ciffnet.models.network import new_network
from experiments.benchmark import rivals
from experiments.benchmark.ours import Ours
from experiments.benchmark.timing import Row, Setup, race, ratio


def phase1(setup: Setup) -> Row:
    ours, steps = Ours(setup), 2 if setup.quick else 6
    makers = {
        "ours": lambda: ours.training(1, steps),
        "keras": lambda: rivals.keras_fit(new_network(1, ours.settings), ours.records, steps),
        "bare": lambda: ours.training(1, steps, bare=True),
    }
    row = race(makers, setup.repeats)
    return row | {
        "ratios": {"phase1": ratio(row, "ours", "keras"), "phase1_limit": ratio(row, "bare", "keras")}
    }


def phase2(setup: Setup) -> Row:
    ours = Ours(setup)
    makers = {
        "ours": ours.second_phase,
        "literal": lambda: rivals.literal(
            new_network(2, ours.settings), ours.records, 2, 3 if setup.quick else 8
        ),
    }
    row = race(makers, setup.repeats)
    return row | {"ratios": {"phase2": ratio(row, "ours", "literal")}}


def phase3(setup: Setup) -> Row:
    ours, steps = Ours(setup), 1 if setup.quick else 3
    makers = {
        "ours": lambda: ours.training(3, steps),
        "literal": lambda: rivals.literal(new_network(3, ours.settings), ours.records, 3, 2 * steps),
        "single": lambda: ours.training(3, steps + 1, cff=False, ccff=False),
        "shared": lambda: ours.training(3, steps + 1, shared_extractor=True),
    }
    return _with_costs("phase3", race(makers, setup.repeats))


def predict(setup: Setup) -> Row:
    ours = Ours(setup)
    makers = {
        "ours": lambda: ours.prediction(3),
        "literal": lambda: rivals.literal(
            new_network(3, ours.settings), ours.records, 0, 3 if setup.quick else 8
        ),
        "single": lambda: ours.prediction(1),
        "shared": lambda: ours.prediction(3, shared_extractor=True),
    }
    return _with_costs("predict", race(makers, setup.repeats))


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
        "keras": lambda: rivals.input_only(ours.records, ours.config, steps, True),
        "decoding": lambda: rivals.input_only(ours.records, ours.config, steps, False),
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
