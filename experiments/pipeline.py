"""The main rows of the paper's Tables I and II on one backbone, with several seeds, on a small budget.

Phase 1 learns from single images of other patients, so that it is trained once and not once for each fold
of the cohort. Seed N holds out their fold N. Phases 2 and 3 are then cross-validated on the cohort.
"""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
from sklearn.metrics import roc_auc_score
from typer import Option

from ciffnet import api
from ciffnet.checks.leakage import TrainingOverlap
from ciffnet.config import parse_settings, read_settings
from ciffnet.evaluation.comparison import WITHIN, Comparison
from ciffnet.evaluation.digits import signed
from ciffnet.evaluation.metrics import shown
from ciffnet.runs.folder import Run, out_of_fold
from experiments.study import slug
from tfrecords_tools._support.errors import InputError
from tfrecords_tools._support.files import write_text
from tfrecords_tools._support.messages import logger
from tfrecords_tools._support.program import run_command
from tfrecords_tools._support.terminal import say
from tfrecords_tools.delimited import from_csv, to_csv, to_markdown
from tfrecords_tools.records import Records

POOLINGS: dict[str, dict[str, Any]] = {
    "Plain": {"mksa": False},
    "SE": {"mksa": False, "comparator": "se"},
    "CBAM": {"mksa": False, "comparator": "cbam"},
    "MKSA": {},
}
Scores = dict[str, list[pd.DataFrame]]  # by row of a table, the predictions of each seed


def _on_cohort(run: Run, cohort: Records) -> pd.DataFrame:
    """Its scores for all the cohort, which are kept beside the run."""
    path = run.path.with_suffix(f".{cohort.fingerprint[:8]}.csv")
    if not path.exists():
        if found := TrainingOverlap(run, cohort).by(run.trained()):
            raise InputError(f"{cohort.path} has images that {run.path} trained on. {found[0][1]}")
        write_text(path, to_csv(api.predict(run.path, records=cohort.path)))
    scores = from_csv(path).set_index("image_name")["target"]
    return out_of_fold(cohort.rows, target=scores[cohort.rows["image_name"]].to_numpy())


def table(title: str, scores: Mapping[str, list[pd.DataFrame]], over: Mapping[str, str]) -> str:
    """Pairs count within one seed and fold. A resample draws each patient with all their seeds' scores."""
    stacked = {}
    for name, frames in scores.items():
        apart = [
            frame.assign(fold=f"{seed} " + frame["fold"].astype(str)).sort_values("image_name")
            for seed, frame in enumerate(frames)
        ]
        stacked[name] = pd.concat(apart, ignore_index=True)
    compared = Comparison(next(iter(stacked.values())), {n: rows["target"] for n, rows in stacked.items()})
    lines = []
    for name, frames in scores.items():
        figures = compared.figures(name)
        bounds = " to ".join(map(shown, figures[f"{WITHIN}_ci"] or ["no interval"]))
        by_seed = ", ".join(shown(roc_auc_score(frame["label"], frame["target"])) for frame in frames)
        gain = signed(*compared.gain(name, over[name]).values()) if name in over else ""
        lines.append([name, f"{shown(figures[WITHIN])} ({bounds})", by_seed, gain, over.get(name, "")])
    return to_markdown([title, "AUC within folds", "Each seed's pooled AUC", "Gain", "Over"], lines)


def pipeline(
    records: Annotated[Path, Option(help="Labelled single images for phase 1, with a fold for each seed.")],
    cohort: Annotated[Path, Option(help="Labelled records of other patients, with all their lesions.")],
    out: Annotated[Path, Option(help="The folder of runs and the tables.")],
    extra: Annotated[list[Path] | None, Option(help="More records, for phase 1.")] = None,
    config: Annotated[Path, Option(help="Settings for all rows.")] = Path("b0_cpu"),
    seed: Annotated[list[int] | None, Option(help="[default: 0, 1 and 2]")] = None,
    settings: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE")] = None,
) -> None:
    """Train each row with each seed, and write the tables. The same command again resumes."""
    shared, patients = read_settings(config) | parse_settings(settings or []), Records(cohort)
    held_out: Scores = defaultdict(list)
    on_cohort: Scores = defaultdict(list)
    for number in seed or range(3):
        for name, pooling in POOLINGS.items():
            logger.info(f"== {name}, seed {number}")
            own: dict[str, Any] = shared | pooling | {"seed": number}
            run = api.train(records, out / slug(f"{name} {number}"), phase=1, fold=number, extra=extra, **own)
            held_out[name].append(run.predictions(1))
            on_cohort[name].append(_on_cohort(run, patients))
        with_mksa = Run(out / f"mksa-{number}")
        later: dict[str, Any] = {"fine_tune": with_mksa.path, "epochs": (0, *with_mksa.config.epochs[1:])}
        run = api.train(cohort, out / f"ciff-net-{number}", controls=True, **later)
        for phase in 2, 3:
            on_cohort[f"Phase {phase}, no context"].append(Run(run.control).predictions(phase))
            on_cohort[f"Phase {phase}"].append(run.predictions(phase))
    over = dict.fromkeys(list(POOLINGS)[1:], "Plain")
    for phase in 2, 3:
        over |= {f"Phase {phase}, no context": "MKSA", f"Phase {phase}": f"Phase {phase}, no context"}
    page = "\n".join([table(records.name, held_out, over), table(cohort.name, on_cohort, over)])
    write_text(out / "pipeline.md", page)
    say(page)


if __name__ == "__main__":
    run_command(pipeline)
