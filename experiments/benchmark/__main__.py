"""`python -m experiments.benchmark`."""

import json
import os
import platform
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from joblib import cpu_count
from typer import Option

from experiments.benchmark import rows
from experiments.benchmark.pytorch import find_interpreter
from experiments.benchmark.timing import Setup
from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools._support.messages import logger
from tfrecords_tools._support.program import run_command
from tfrecords_tools._support.terminal import show_table


def benchmark(
    as_json: Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")] = False,
    quick: Annotated[
        bool, Option("--quick", help="One short turn each, without `options` and `mil`.")
    ] = False,
    row: Annotated[
        list[str] | None,
        Option(help=f"Only these: {', '.join(rows.ROWS + rows.COMMAND_ROWS + rows.MEMORY_ROWS)}."),
    ] = None,
    table: Annotated[Path | None, Option(help="ISIC 2020's train.csv, for its patient sizes.")] = None,
    originals: Annotated[Path | None, Option(help="A folder with some 6000x4000 JPEGs.")] = None,
    backbone: str = "efficientnet-b0",
    size: int = 224,
    turns: Annotated[int, Option(min=1, help="Timed turns of each side; more on a noisy machine.")] = 3,
    pytorch: Annotated[
        str | None,
        Option(
            metavar="PYTHON", help="An interpreter with torch and timm. By default this one, if it has both."
        ),
    ] = None,
    run: Annotated[
        Path | None, Option(help="Five folds of b0_frozen, for one_patient and submission.")
    ] = None,
) -> None:
    """Measure each row against its baseline. Run nothing else meanwhile."""
    if unknown := set(row or []) - set(rows.ROWS + rows.COMMAND_ROWS + rows.MEMORY_ROWS):
        raise InputError(f"There is no row {listing(unknown)}.")
    if sample := os.environ.get("CIFFNET_SAMPLE_DATA"):
        table = table or Path(sample, "isic2020/tables/train.csv")
        originals = originals or Path(sample, "isic2020/originals")
    if not table:
        logger.info("Without --table, patient sizes are generated to resemble ISIC 2020's.")
    engine = os.environ.get("KERAS_BACKEND", "tensorflow")
    usable = rows.ROWS if engine == "tensorflow" else rows.ON_EITHER_ENGINE
    if lacking := set(row or []) & set(rows.ROWS) - set(usable):
        raise InputError(f"The baselines of {listing(lacking)} need KERAS_BACKEND=tensorflow.")
    details, names = {}, row or [name for name in usable if not (quick and name in ("options", "mil"))]
    on_a_run = {"one_patient", "submission"} & set(names)
    pytorch = find_interpreter(pytorch, backbone) if on_a_run or {"phase1", "predict"} & set(names) else None
    if on_a_run and not (run and pytorch):
        raise InputError(f"The rows {listing(sorted(on_a_run))} need --run and PyTorch.")
    with TemporaryDirectory() as scratch:
        setup = Setup(
            Path(scratch), table, originals, quick, backbone, size, turns, pytorch, 100 if quick else 200, run
        )
        for name in names:
            logger.info(f"Measuring {name}.")
            details[name] = rows.in_own_process(name, setup)
    ratios = {name: (value, one) for one in details.values() for name, value in one.get("ratios", {}).items()}
    figures = {
        name: float(value) for one in details.values() for name, value in one.get("figures", {}).items()
    }
    where = f"{backbone} at {size} px on {engine}, {cpu_count()} {platform.machine()} cores"
    where += ", real patient sizes" if table else ", generated patient sizes"
    if as_json:
        medians = {name: value["median"] for name, (value, _) in ratios.items()}
        print(json.dumps(medians | figures | {"setup": where, "details": details}, indent=2))
        return
    lines = [
        [
            name,
            f"{v['median']:.2f}",
            f"{v['low']:.2f} to {v['high']:.2f}",
            f"{one['our_peak_gb']:.1f}" if name in details and name not in rows.COMMAND_ROWS else "",
        ]
        for name, (v, one) in ratios.items()
    ]
    lines += [[name, f"{value:.2f}", "", ""] for name, value in figures.items()]
    show_table(["", "median", "range", "our peak GB"], lines, where)


if __name__ == "__main__":
    run_command(benchmark)
