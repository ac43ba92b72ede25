"""The CIFF-Net paper's Table I, Table II and gain from each phase. They share runs in one --out."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import pandas as pd
from typer import Argument, Option

from ciffnet import api, backend
from ciffnet.checks.leakage import TrainingOverlap
from ciffnet.config import Config, parse_settings, read_settings
from ciffnet.runs.folder import Run, out_of_fold
from experiments import published
from experiments.study import Study
from tfrecords_tools._support.errors import InputError
from tfrecords_tools._support.program import run_command
from tfrecords_tools.records import Records

FULL = "MKSA + CFF + CCFF"
RIVALS = {"CI-Net": "ci-net", "Taxonomies": "taxonomies", "L-CNN-style": "l-cnn", "MB-DCNN": "mb-dcnn"}


def _phase_count(architecture: str) -> int:
    backend.load()
    from ciffnet.training.phases import phases_of

    return len(phases_of(Config(architecture=architecture)))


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


def table_2(
    study: Study, plain: dict[str, str], rival_settings: Callable[[str], dict[str, Any]], test: Path | None
) -> None:
    """`plain` has the backbone of each row that is only a backbone. One that repeats ResNet's is left out."""
    has_patients = Records(study.records).rows["patient"].duplicated().any()
    resnet = modules("Baseline") | {"backbone": plain["ResNet"]}
    rows = {
        "ResNet": resnet,
        "SE-Net": resnet | {"comparator": "se"},
        "CBAM": resnet | {"comparator": "cbam"},
    }
    rows |= {name: resnet | {"backbone": one} for name, one in plain.items() if one != plain["ResNet"]}
    rows |= {"MKSA": modules("MKSA")} | ({"CIFF-Net": modules(FULL)} if has_patients else {})
    runs = {name: study.run(name, row, "all" if has_patients else 1) for name, row in rows.items()}
    runs |= {name: study.run_alone(name, rival_settings(one)) for name, one in RIVALS.items()}
    _write_table_2(
        study, "table2", {name: run.out_of_fold(run.trained(study.fold)) for name, run in runs.items()}
    )
    if test:
        _write_table_2(replace(study, records=test), "table2-test", _on_test(study, runs, Records(test)))


def _on_test(study: Study, runs: dict[str, Run], test: Records) -> dict[str, pd.DataFrame]:
    """Each row's scores on other records. If the first had no patients, CIFF-Net's fusion learns here."""
    scores = {}
    for name, run in runs.items():
        if overlap := TrainingOverlap(run, test).by(run.trained(study.fold)):
            raise InputError(f"--test {test.path} has images that {name} trained on. {overlap[0][1]}")
        target = api.predict(run.path, records=test.path, fold=study.fold).set_index("image_name")["target"]
        scores[name] = out_of_fold(test.rows, target=target[test.rows["image_name"]].to_numpy())
    if "CIFF-Net" not in runs:
        parent = runs["MKSA"]
        settings: dict[str, Any] = {"epochs": (0, parent.config.epochs[1], 0), "fine_tune": parent.path}
        run = api.train(test.path, study.out / "fusion-on-test", phase=2, controls=True, **settings)
        scores["CIFF-Net"] = run.predictions(2)
        scores["CIFF-Net's no-context control"] = Run(run.control).predictions(2)
    return scores


def _write_table_2(study: Study, stem: str, scores: dict[str, pd.DataFrame]) -> None:
    quoted = {
        row: dict(zip(published.TABLE_2_MEASURES, f, strict=True)) for row, f in published.TABLE_2.items()
    }
    title = (
        "Table II. Gains are over ResNet. SE-Net and CBAM add one such block to its last feature map. The "
        "paper names no threshold, and its accuracies do not follow from its sensitivities and specificities."
    )
    study.write(stem, title, scores, {name: "ResNet" for name in scores if name != "ResNet"}, quoted)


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
    backbone: Annotated[str | None, Option(help="That of CIFF-Net, MKSA and the four rivals.")] = None,
    fold: Annotated[str, Option(metavar="K|all")] = "all",
    settings: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE")] = None,
    resnet: Annotated[str | None, Option(help="Of ResNet, SE-Net and CBAM.  [default: resnet50]")] = None,
    densenet: Annotated[str | None, Option(help="Of DenseNet.  [default: densenet121]")] = None,
    efficientnet: Annotated[str | None, Option(help="Of EfficientNet.  [default: efficientnet-b3]")] = None,
    one_backbone: Annotated[
        bool, Option("--one-backbone", help="Give all rows CIFF-Net's backbone.")
    ] = False,
    test: Annotated[Path | None, Option(help="Also score Table II's rows on these labelled records.")] = None,
) -> None:
    """Train a table's rows and write it as CSV and Markdown. The same command again resumes."""
    given = parse_settings(settings or []) | ({"backbone": backbone} if backbone else {})
    # `contrast` is not in the paper, and would count towards CCFF's rows.
    study = Study(records, extra or [], out, fold, {"contrast": False} | read_settings(config) | given)
    if which != "table2" and (test or one_backbone):
        raise InputError("--test and --one-backbone go with table2 only.")
    if one_backbone and (resnet or densenet or efficientnet):
        raise InputError("--one-backbone goes with none of --resnet, --densenet and --efficientnet.")

    def rival_settings(architecture: str) -> dict[str, Any]:
        """Without its own table in the config, each phase gets phase 1's epochs and learning rate."""
        chosen, shared = read_settings(config, architecture) | given, study.settings
        for key in "epochs", "learning_rates":
            if key in shared and chosen[key] == shared[key]:
                count = _phase_count(architecture)
                chosen[key] = [shared[key][0]] * count
        return chosen | {"architecture": architecture}

    if which == "table2":
        plain = {"ResNet": resnet or "resnet50", "DenseNet": densenet or "densenet121"}
        plain["EfficientNet"] = efficientnet or "efficientnet-b3"
        same = {"ResNet": Config().updated(study.settings).backbone}
        table_2(study, same if one_backbone else plain, rival_settings, test)
    else:
        {"table1": table_1, "phases": phase_gains}[which](study)


if __name__ == "__main__":
    run_command(tables)
