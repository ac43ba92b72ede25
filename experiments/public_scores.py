"""Does context add to models' out-of-fold scores? CFF and CCFF on those scores as features, with controls."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
from typer import Option

from ciffnet import api
from ciffnet.blending.stacking import ranked
from ciffnet.evaluation import controls
from ciffnet.evaluation.comparison import Comparison
from ciffnet.evaluation.digits import signed
from ciffnet.evaluation.metrics import auc, shown
from ciffnet.runs import score_files
from ciffnet.runs.folder import Run
from ciffnet.runs.members import Members, read_members
from tfrecords_tools._support.files import write_text
from tfrecords_tools._support.messages import logger
from tfrecords_tools._support.program import run_command
from tfrecords_tools._support.terminal import brief, say
from tfrecords_tools.delimited import to_markdown

_RECIPE: dict[str, Any] = {"controls": True, "weight_decay": 0.1, "learning_rates": (1e-4, 1e-3, 1e-5)}
_HEADER = [
    *("Seed", "No context", "With context", "Gain", "Gain, both with count and metadata"),
    *("Count's own gain", "Smallest gain that could show", "Verdict"),
]


def public_scores(
    scores: Annotated[Path, Option(help="A folder of oof_*.csv files, each with a fold column.")],
    table: Annotated[Path, Option(help="Their labels, patients and metadata.")],
    out: Annotated[Path, Option(help="The folder of records, runs and the table.")],
    seeds: Annotated[int, Option(min=1)] = 3,
) -> None:
    """Train on the models that share the commonest folds, and on the weakest alone. Repeating it resumes."""
    members = read_members([], sorted(scores.glob("oof_*.csv")), [table], None, None, None, True)
    names = _sharing_folds(members)
    rows = members.rows.assign(fold=members.folds[names[0]]).rename(columns={"label": "target"})
    # Each fold's scores come from a model of its own. Their ranks within the fold share one scale.
    features = pd.DataFrame(ranked(members.scores[names], members.folds), columns=names)
    weakest = min(names, key=lambda name: auc(rows["target"], features[name]) or 0)
    page = f"{len(rows):,} images, {rows['target'].sum():,} positive. AUC is within folds.\n"
    for folder, title, used in ("all", f"{len(names)} models", names), ("weakest", weakest, [weakest]):
        records = api.prepare(features=features[used].to_numpy(), table=rows, out=out / folder / "records")
        found = []
        for seed in range(seeds):
            logger.info(f"== {title}, seed {seed}")
            with brief():
                found.append(
                    _scores(api.train(records.path, out / folder / f"seed{seed}", seed=seed, **_RECIPE))
                )
        lines = [[str(seed), *_line([one])] for seed, one in enumerate(found)]
        lines.append(["All seeds", *_line(found)])
        page += f"\n## {title}\n\n{to_markdown(_HEADER, lines)}"
    write_text(out / "study.md", page)
    say(f"{page}\nIt is in {out / 'study.md'}.")


def _sharing_folds(members: Members) -> list[str]:
    folds = members.folds
    return max(([name for name in folds if folds[name].equals(folds[one])] for one in folds), key=len)


def _scores(run: Run) -> pd.DataFrame:
    rows, control = (score_files.from_run(one, run.phases[-1]) for one in (run, Run(run.control)))
    return rows.assign(no_context=control["score"], phase_1=score_files.from_run(run, run.phases[0])["score"])


def _line(seeds: list[pd.DataFrame]) -> list[Any]:
    """The runs have the same records, and so the same order of rows."""
    each = []
    for rows in seeds:
        model, control = rows["score"].to_numpy(), rows["no_context"].to_numpy()
        counted = controls.with_metadata(rows.assign(sex="", age=np.nan, site=""), control)
        own = {"model": model, "no_context": control, "counted": counted}
        own |= {name: rows[name].to_numpy() for name in ("swapped", "phase_1")}
        each.append(own | controls.plus_metadata(rows, model, control))
    scores = {name: np.array([own[name] for own in each]) for name in each[0]}
    count = Comparison(rows, {"with": scores.pop("counted"), "without": scores["no_context"]}).gain(
        "with", "without"
    )
    compared = controls.compare(rows, scores, 1000, 0)
    verdict = controls.verdict(compared, True)
    gains = compared["no_context"], compared["no_context_plus_metadata"], count
    return [
        *(shown(compared[name]["auc_within_folds"], 4) for name in ("no_context", "model")),
        *(signed(one["gain"], one["gain_ci"], 4) for one in gains),
        shown(verdict["smallest_gain"], 4),
        verdict["answer"],
    ]


if __name__ == "__main__":
    run_command(public_scores)
