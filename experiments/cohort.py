"""Records of a generated cohort."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from typer import Option

from ciffnet.data.synthetic import Scenario, generate
from tfrecords_tools._support.program import run_command
from tfrecords_tools._support.terminal import say
from tfrecords_tools.preparation import prepare
from tfrecords_tools.schema import MANIFEST


def cohort(
    out: Annotated[Path, Option(help="The records to write.")],
    scenario: Annotated[Scenario, Option(help="What finds the ordinary-looking melanomas.")] = "context",
    patients: int = 300,
    folds: int = 2,
    seed: int = 0,
) -> None:
    """Generate synthetic patients and prepare their records, unless --out already has records."""
    if (out / MANIFEST).exists():
        say(f"{out} already has records, which are left as they are.")
        return
    with TemporaryDirectory() as scratch:
        table = generate(Path(scratch), patients, scenario=scenario, seed=seed)
        records = prepare(Path(scratch, "images"), table, out, size=32, folds=folds)
    say(f"{out} has {len(records)} synthetic images.")


if __name__ == "__main__":
    run_command(cohort)
