"""The CIFF-Net paper's Table I, Table II and gain from each phase. They share runs in one --out."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from ciffnet.config import parse_settings, read_settings
from ciffnet_support.program import run_command
from experiments import published
from experiments.study import Study

FULL = "MKSA + CFF + CCFF"


def modules(row: str) -> dict[str, Any]:
    """The switches of a row of Table I."""
    switches = {name.lower(): name in row.split() for name in ("MKSA", "CFF", "CCFF")}
    return switches | ({"bfus": 1} if "1 BFU" in row else {})


def table_1(study: Study) -> None:
    scores = {row: study.run(row, modules(row)).predictions(3) for row in published.TABLE_1}
    columns = [
        f"{backbone} {name}" for backbone in published.BACKBONES for name in published.TABLE_1_MEASURES
    ]
    quoted = {row: dict(zip(columns, figures, strict=True)) for row, figures in published.TABLE_1.items()}
    title = "Table I. Every row has the same epochs in all three phases. Gains are over Baseline."
    study.write("table1", title, scores, dict.fromkeys(list(scores)[1:], "Baseline"), quoted)


def table_2(study: Study, resnet: str, densenet: str, efficientnet: str) -> None:
    baselines = {
        "ResNet": {"backbone": resnet},
        "SE-Net": {"backbone": resnet, "comparator": "se"},
        "CBAM": {"backbone": resnet, "comparator": "cbam"},
        "DenseNet": {"backbone": densenet},
        "EfficientNet": {"backbone": efficientnet},
    }
    runs = {"CIFF-Net": study.run(FULL, modules(FULL))}
    runs |= {name: study.run(name, modules("Baseline") | settings) for name, settings in baselines.items()}
    quoted = {
        row: dict(zip(published.TABLE_2_MEASURES, f, strict=True)) for row, f in published.TABLE_2.items()
    }
    title = (
        "Table II. Gains are over ResNet. SE-Net and CBAM add one such block to its last feature map. The "
        "paper names no threshold, and its accuracies do not follow from its sensitivities and specificities."
    )
    scores = {name: run.predictions(3) for name, run in runs.items()}
    study.write("table2", title, scores, {name: "ResNet" for name in runs if name != "ResNet"}, quoted)


def phase_gains(study: Study) -> None:
    full, plain = (study.run(row, modules(row)) for row in (FULL, "MKSA"))
    scores = {f"phase {n}": full.predictions(n) for n in (1, 2, 3)}
    scores |= {f"phase {n}, no context": plain.predictions(n) for n in (2, 3)}
    before = {"phase 2": "phase 1", "phase 3": "phase 2"}
    before |= {"phase 2, no context": "phase 1", "phase 3, no context": "phase 2, no context"}
    quoted = {f"phase {n}": {"gain": gain} for n, gain in published.PHASE_GAINS.items()}
    study.write("phases", "The gain from each phase over the one before it.", scores, before, quoted)


def tables(
    which: Annotated[Literal["table1", "table2", "phases"], Argument()],
    records: Annotated[Path, Option(help="Labelled records.")],
    out: Annotated[Path, Option(help="The folder of runs and tables.")],
    extra: Annotated[list[Path] | None, Option(help="More records, for phase 1.")] = None,
    config: Annotated[Path | None, Option(help="Settings for all rows.")] = None,
    backbone: Annotated[str | None, Option(help="CIFF-Net's backbone.")] = None,
    fold: Annotated[str, Option(metavar="K|all")] = "all",
    settings: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE")] = None,
    resnet: Annotated[str, Option(help="Table II's ResNet, SE-Net and CBAM.")] = "resnet50",
    densenet: Annotated[str, Option(help="Table II's DenseNet.")] = "densenet121",
    efficientnet: Annotated[str, Option(help="Table II's EfficientNet.")] = "efficientnet-b3",
) -> None:
    """Train a table's rows and write it as CSV and Markdown. The same command again resumes."""
    common = (
        read_settings(config) | parse_settings(settings or []) | ({"backbone": backbone} if backbone else {})
    )
    study = Study(records, extra or [], out, fold, common)
    if which == "table2":
        table_2(study, resnet, densenet, efficientnet)
    else:
        {"table1": table_1, "phases": phase_gains}[which](study)


if __name__ == "__main__":
    run_command(tables)
