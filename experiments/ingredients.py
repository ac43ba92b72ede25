"""What each ingredient of a frozen backbone's recipe gains in phase 1, by `compare` against one other row."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from ciffnet import api
from ciffnet.config import read_settings
from ciffnet.evaluation.digits import signed
from ciffnet.evaluation.metrics import shown
from experiments.study import slug
from tfrecords_tools._support.files import write_text
from tfrecords_tools._support.messages import logger
from tfrecords_tools._support.program import run_command
from tfrecords_tools._support.terminal import brief, say
from tfrecords_tools.delimited import to_markdown

_ADAM = {"epochs": (5, 0, 0), "learning_rates": (1e-4, 1e-4, 1e-5)}
# Each row's name, the row that it builds on, and what it changes.
ROWS: list[tuple[str, str, dict[str, Any]]] = [
    ("cpu_sample", "", {}),
    ("No MKSA", "cpu_sample", {"mksa": False}),
    ("Probe", "No MKSA", {"probe": True, "epochs": (0, 0, 0), "monitor": "train"}),
    ("224 px, one view", "Probe", {"size": 224, "views": 1}),
    ("Class, centre and spread", "224 px, one view", {"depths": 1}),
    ("Four depths", "Class, centre and spread", {"depths": 4}),
    ("Metadata", "Four depths", {"metadata": True}),
    ("Three views", "Metadata", {"views": 3}),
    ("Colour jitter", "Three views", {"colour_jitter": 0.2}),
    ("Coarse dropout", "Three views", {"coarse_dropout": 0.1}),
    ("Adam after the probe", "Three views", _ADAM),
    ("Cosine schedule", "Adam after the probe", {"schedule": "cosine"}),
    ("Weight decay", "Adam after the probe", {"weight_decay": 1.0}),
    ("Weight average", "Adam after the probe", {"weight_average": 0.99}),
    ("Mixup", "Adam after the probe", {"mixup": 0.4}),
    ("MKSA beside the depths", "Metadata", _ADAM | {"mksa": True}),
    ("Head over diagnoses", "MKSA beside the depths", {"diagnosis_weight": 0.5}),
    ("Extra", "Metadata", {"extra_weights": (1,)}),
    ("Extra, aligned", "Extra", {"align_sources": True}),
    ("Extra, aligned, at 0.3", "Extra, aligned", {"extra_weights": (0.3,)}),
]


def ingredients(
    records: Annotated[Path, Option(help="Labelled records. Never those on which you will report.")],
    out: Annotated[Path, Option(help="The folder of runs and the table.")],
    extra: Annotated[Path | None, Option(help="Records of another source, for the last rows.")] = None,
) -> None:
    """Train each row's phase 1 on all folds. The same command again resumes."""
    settings: dict[str, dict[str, Any]] = {
        "": read_settings(Path("cpu_sample")) | {"cache_dir": str(out / "cache")}
    }
    lines = []
    for name, base, changes in ROWS:
        settings[name] = settings[base] | changes
        if "extra_weights" in settings[name] and not extra:
            continue
        logger.info(f"== {name}")
        with brief():
            more = extra if "extra_weights" in settings[name] else None
            run = api.train(records, out / slug(name), phase=1, extra=more, **settings[name])
        mean = np.mean([(run.summary(fold, 1) or {})["auc"] for fold in run.folds])
        found = api.compare([out / slug(base), run.path])["models"][1] if base else None
        lines.append([name, base, shown(mean), signed(found["gain"], found["gain_ci"]) if found else ""])
        write_text(out / "ingredients.md", page := to_markdown(["", "Added to", "Mean AUC", "Gain"], lines))
    say(page)


if __name__ == "__main__":
    run_command(ingredients)
