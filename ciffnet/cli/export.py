"""The `export` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ciffnet_support.terminal import say


def export(
    out: Annotated[Path, Option(help="The folder to write.")],
    run: Annotated[Path, Option(help="A trained run.")] = Path("runs/default"),
    fold: Annotated[str, Option(metavar="K|all", help="One fold, or the mean of all trained ones.")] = "all",
    phase: Annotated[int | None, Option(help="The phase to use.  [default: each fold's last]")] = None,
) -> None:
    """Write a SavedModel that scores one patient's lesions with TensorFlow alone."""
    from ciffnet.inference import saved_model

    saved_model.export(run, out, fold=fold, phase=phase)
    say(f"The SavedModel is in {out}. Its model card, {out / saved_model.CARD}, shows how to call it.")
