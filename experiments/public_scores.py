"""Does context add to models' out-of-fold scores? CFF and CCFF on those scores as features, with controls."""

from pathlib import Path
from typing import Annotated, Any

import pandas as pd
from typer import Option

from ciffnet import api
from ciffnet.evaluation.blending import ranked
from ciffnet.evaluation.formatting import shown, signed
from ciffnet.evaluation.metrics import auc
from ciffnet.evaluation.model_scores import read_models
from tfrecords_tools._support.files import write_text
from tfrecords_tools._support.messages import logger
from tfrecords_tools._support.program import run_command
from tfrecords_tools._support.terminal import brief, say
from tfrecords_tools.tables.files import as_sources
from tfrecords_tools.tables.output import to_markdown

_RECIPE: dict[str, Any] = {"controls": True, "weight_decay": 0.1, "learning_rates": (1e-4, 1e-3, 1e-5)}
_HEADER = [
    *("Seed", "No context", "With context", "Gain", "Gain, both with count and metadata"),
    *("Smallest gain that could show", "Verdict"),
]


def public_scores(
    scores: Annotated[Path, Option(help="A folder of oof_*.csv files, each with a fold column.")],
    table: Annotated[Path, Option(help="Their labels, patients and metadata.")],
    out: Annotated[Path, Option(help="The folder of records, runs and the table.")],
    seeds: Annotated[int, Option(min=1)] = 3,
) -> None:
    """Train on the models that share the commonest folds, and on the weakest alone. Repeating it resumes."""
    files = as_sources(sorted(scores.glob("oof_*.csv")), "scores")
    models = read_models([], files, as_sources(table, "table"), None, None, None, True)
    names = _sharing_folds(models.folds)
    rows = models.rows.assign(fold=models.folds[names[0]]).rename(columns={"label": "target"})
    # Each fold's scores come from a model of its own. Their ranks within the fold share one scale.
    features = pd.DataFrame(ranked(models.scores[names], models.folds), columns=names)
    weakest = min(names, key=lambda name: auc(rows["target"], features[name]) or 0)
    page = f"{len(rows):,} images, {rows['target'].sum():,} positive. AUC is within folds.\n"
    for folder, title, used in ("all", f"{len(names)} models", names), ("weakest", weakest, [weakest]):
        records = api.prepare(features=features[used].to_numpy(), table=rows, out=out / folder / "records")
        runs = [out / folder / f"seed{seed}" for seed in range(seeds)]
        for seed, run in enumerate(runs):
            logger.info(f"== {title}, seed {seed}")
            with brief():
                api.train(records.path, run, seed=seed, **_RECIPE)
        lines = [[str(seed), *_cells([run])] for seed, run in enumerate(runs)]
        lines.append(["All seeds", *_cells(runs)])
        page += f"\n## {title}\n\n{to_markdown(_HEADER, lines)}"
    write_text(out / "study.md", page)
    say(f"{page}\nIt is in {out / 'study.md'}.")


def _sharing_folds(folds: pd.DataFrame) -> list[str]:
    """The largest set of models that have the same folds. `folds` has a column for each model."""
    return max(([name for name in folds if folds[name].equals(folds[other])] for other in folds), key=len)


def _cells(runs: list[Path]) -> list[str]:
    """A row of the table, for these seeds together."""
    result = api.evaluate(runs)
    controls, verdict = result["controls"], result["verdict"]
    gains = controls["no_context"], controls["no_context_plus_metadata"]
    return [
        *(shown(controls[name]["auc_within_folds"], 4) for name in ("no_context", "model")),
        *(signed(gain["gain"], gain["gain_ci"], 4) for gain in gains),
        shown(verdict["smallest_gain"], 4),
        verdict["answer"],
    ]


if __name__ == "__main__":
    run_command(public_scores)
