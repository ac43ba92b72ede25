"""`python -m experiments.accelerator`. It needs no network and no data, and under JAX no TensorFlow."""

import os
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from typer import Option

from ciffnet.config import Config, Precision
from experiments.accelerator import rows
from experiments.accelerator.processes import in_own_process
from experiments.benchmark.pytorch import find_interpreter
from experiments.benchmark.timing import Row, Setup
from tfrecords_tools._support.errors import InputError, RunError, listing
from tfrecords_tools._support.files import write_json
from tfrecords_tools._support.messages import logger
from tfrecords_tools._support.outputs import Output, guard_outputs, holds
from tfrecords_tools._support.program import run_command
from tfrecords_tools._support.terminal import say, show_table


def accelerator(
    out: Annotated[Path | None, Option(metavar="JSON", help="Write every figure, after each row.")] = None,
    row: Annotated[list[str] | None, Option(help=f"Only these: {', '.join(rows.ROWS)}.")] = None,
    quick: Annotated[
        bool, Option("--quick", help="A tiny model and single steps, to try it on a CPU.")
    ] = False,
    precision: Annotated[Precision, Option(help="By default the fastest that the device has.")] = "auto",
    backbone: Annotated[str | None, Option(help="[default: efficientnet-b3]")] = None,
    size: Annotated[int | None, Option(help="[default: 384]")] = None,
    pytorch: Annotated[
        str | None,
        Option(
            metavar="PYTHON", help="An interpreter with torch and timm. By default this one, if it has both."
        ),
    ] = None,
) -> None:
    """Check a step against the CPU's, and time the default recipe beside compiled PyTorch."""
    names = row or list(rows.ROWS)
    if unknown := set(names) - set(rows.ROWS):
        raise InputError(f"There is no row {listing(unknown)}. The rows are {listing(rows.ROWS)}.")
    guard_outputs(files={"--out": Output(out, "an earlier result", holds(rb'\{.*"xla_flags"'))})
    backbone = backbone or ("tiny" if quick else Config().backbone)
    size = size or (32 if quick else 384)
    peer = find_interpreter(pytorch, backbone) if set(names) & set(rows.WITH_PEER) else None
    results: dict[str, Row] = {}
    with TemporaryDirectory() as scratch:
        stored_images = 32 if quick else 4096
        setup = Setup(Path(scratch), None, None, quick, backbone, size, 2, peer, stored_images)
        for name in names:
            logger.info(f"Measuring {name}.")
            results[name] = in_own_process(rows.measure, name, setup, precision)
            if out:
                about = {"backbone": backbone, "size": size, "quick": quick}
                write_json(out, about | {"xla_flags": os.environ.get("XLA_FLAGS", ""), "rows": results})
            if name == "agreement":
                _show_agreement(results[name])
    if timed := {name: one for name, one in results.items() if name != "agreement"}:
        _show_speeds(timed, f"{backbone} at {size} px")


def _show_agreement(row: Row) -> None:
    errors = ", ".join(f"{name.replace('_', ' ')} {value:.1e}" for name, value in row["figures"].items())
    if not row["agrees"]:
        raise RunError(f"A step on {listing(row['devices'])} does not agree with the CPU's: {errors}.")
    say(f"A step on {listing(row['devices'])} agrees with the CPU's: {errors}.")


def _show_speeds(results: Mapping[str, Row], model: str) -> None:
    lines = []
    for name, row in results.items():
        figures, ratios = row["figures"], row["ratios"]
        lines.append(
            [
                name,
                f"{figures['images_per_second']:,.0f}",
                f"{figures['waiting_share']:.0%}",
                f"{figures['peak_gb']:.1f}",
                f"{figures['compile_seconds']:.0f}",
                f"{figures['peer_images_per_second']:,.0f}" if "peer" in row else "",
                *(
                    f"{ratios[key]['median']:.2f}" if key in ratios else ""
                    for key in ("over_peer", "time_over_phase1")
                ),
            ]
        )
    header = [
        "",
        "images/s",
        "waiting",
        "peak GB",
        "compile s",
        "peer's images/s",
        "over peer",
        "time over phase 1",
    ]
    show_table(header, lines, f"{model}, {row['precision']}, {row['engine']} on {listing(row['devices'])}")


if __name__ == "__main__":
    run_command(accelerator)
