"""The `export` command."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from ciffnet.cli import flags
from tfrecords_tools._support.terminal import say


def export(
    out: Annotated[Path, Option(help="The folder to write, or the .keras or .onnx file.")],
    run: Annotated[Path, Option(help="A trained run.")] = Path("runs/default"),
    fold: Annotated[str, Option(metavar="K|all", help="One fold, or the mean of all trained ones.")] = "all",
    phase: Annotated[int | None, Option(help="The phase to use.  [default: each fold's last]")] = None,
    format: Annotated[Literal["savedmodel", "keras", "onnx"], Option(help="What to write.")] = "savedmodel",
    sensitivity: flags.Sensitivity = None,
    prevalence: flags.Prevalence = None,
    plugin: flags.Plugins = None,
) -> None:
    """Write a model that scores one patient's lesions: a SavedModel, a Keras file or an ONNX file.

    \b
    Example:
      ciffnet export --run runs/first --out saved_model
    """
    from ciffnet import api
    from ciffnet.inference import saved_model

    flags.import_plugins(plugin)
    api.export(
        run, out, fold=fold, phase=phase, format=format, sensitivity=sensitivity, prevalence=prevalence
    )
    if format == "keras":
        say(f"The model is in {out}. After `import ciffnet`, keras.saving.load_model opens it.")
    elif format == "onnx":
        say(f"The model is in {out}. onnxruntime runs it, and its metadata describes its inputs.")
    else:
        say(f"The SavedModel is in {out}. Its model card, {out / saved_model.CARD}, shows how to call it.")
