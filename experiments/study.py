"""Runs on the same folds that share what they can, and a table that compares them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from ciffnet import api, backend
from ciffnet.config import Config
from ciffnet.evaluation.comparison import WHY_NO_INTERVAL, Comparison
from ciffnet.evaluation.formatting import bounded, shown, signed
from ciffnet.evaluation.metrics import confusion, fold_aucs
from ciffnet.runs.folder import Run
from tfrecords_tools._support.files import write_text
from tfrecords_tools._support.messages import logger
from tfrecords_tools._support.terminal import say
from tfrecords_tools.tables.output import to_csv, to_markdown


@dataclass
class Study:
    """Trains the rows of a table, and writes the table.

    Attributes:
        records: The labelled records whose folds every row uses.
        extra: More records, for phase 1.
        out: The folder of runs and tables.
        fold: A fold's number, or "all".
        settings: The settings that all the rows share.
    """

    records: Path
    extra: Sequence[Path]
    out: Path
    fold: str
    settings: dict[str, Any]
    _trained: dict[Config, Run] = field(default_factory=dict)

    def run(self, name: str, changes: Mapping[str, Any], phase: int | str = "all") -> Run:
        """Train a row. Rows with the same extractor start from one phase 1, and share its feature cache."""
        settings: dict[str, Any] = {"cache_dir": str(self.out / "cache")} | self.settings | dict(changes)
        config = Config().updated(settings)
        if config not in self._trained:
            logger.info(f"== {name}")
            kind = f"{Path(config.backbone).name} {config.comparator} mksa {config.mksa}"
            first, row = self.out / "phase1" / _slug(kind), self.out / _slug(name)
            backend.load()
            from ciffnet.training.phases import settings_of_phase_1

            shared = self.settings | {
                key: settings[key] for key in (*settings_of_phase_1(config), "cache_dir") if key in settings
            }
            run = api.train(self.records, first, phase=1, fold=self.fold, extra=self.extra, **shared)
            if phase != 1:
                run = api.train(self.records, row, fold=self.fold, init_from=first, **settings)
            self._trained[config] = run
        return self._trained[config]

    def run_alone(self, name: str, settings: Mapping[str, Any]) -> Run:
        """Train a row that shares nothing with the others, not even their settings."""
        logger.info(f"== {name}")
        return api.train(self.records, self.out / _slug(name), fold=self.fold, extra=self.extra, **settings)

    def write(
        self,
        stem: str,
        title: str,
        predictions: Mapping[str, pd.DataFrame],
        against: Mapping[str, str],
        published: Mapping[str, Mapping[str, float]],
    ) -> None:
        """Write our rows, each with its gain over the row that `against` names, beside the published ones."""
        ours = _metrics(predictions, against)
        names = list(ours)
        columns = list(next(iter(published.values())))
        shown_columns = (
            columns if len(columns) <= 4 else [column for column in columns if column.endswith("auc")]
        )
        lines, rows = [], []
        for name in names:
            theirs, row = published.get(name, {}), ours[name]
            lines.append([name, *_cells(row), *(shown(theirs[c]) if theirs else "" for c in shown_columns)])
            flat = {key: value for key, value in row.items() if not key.endswith("_ci")}
            for key in ("auc", "auc_within_folds", "gain"):
                flat |= dict(zip((f"{key}_low", f"{key}_high"), row.get(f"{key}_ci") or (), strict=False))
            paper = {_slug(f"published {c}").replace("-", "_"): value for c, value in theirs.items()}
            rows.append({"row": name, **flat, **paper})
        header = ["", "pooled AUC", "gain within folds", "mean ± sd of folds", "sensitivity", "specificity"]
        if not all(row["auc_ci"] and row.get("gain_ci", True) for row in ours.values()):
            title += f" Some figures have no interval: {WHY_NO_INTERVAL}."
        page = (
            f"{title} Intervals are 95%, over patients; our threshold is 0.5. Ours are on "
            f"{self.records.name} and the paper's on all of ISIC 2020: they are not comparable.\n\n"
        ) + to_markdown([*header, *(f"paper: {c.replace('auc', 'AUC')}" for c in shown_columns)], lines)
        write_text(self.out / f"{stem}.csv", to_csv(pd.DataFrame(rows)))
        write_text(self.out / f"{stem}.md", page)
        say(f"{page}\nIt is in {self.out / stem}.md and .csv.")


def _slug(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower())


def _metrics(
    predictions: Mapping[str, pd.DataFrame], against: Mapping[str, str]
) -> dict[str, dict[str, Any]]:
    folds = set.intersection(*(set(frame["fold"]) for frame in predictions.values()))
    frames = {
        name: frame[frame["fold"].isin(folds)].sort_values("image_name")
        for name, frame in predictions.items()
    }
    scores = {name: frame["target"] for name, frame in frames.items()}
    compared = Comparison(next(iter(frames.values())), scores)
    rows: dict[str, dict[str, Any]] = {}
    for name, frame in frames.items():
        aucs = fold_aucs(frame)
        rows[name] = compared.figures(name) | {"mean": aucs["mean"], "sd": aucs["sd"]}
        rows[name] |= confusion(frame["label"], scores[name] >= 0.5)
        if name in against:
            rows[name] |= compared.gain(name, against[name])
    return rows


def _cells(row: dict[str, Any]) -> list[str]:
    return [
        bounded(row),
        signed(row["gain"], row["gain_ci"]) if "gain" in row else "",
        shown(row["mean"]) + ("" if row["sd"] is None else f" ± {row['sd']:.3f}"),
        shown(row["sensitivity"]),
        shown(row["specificity"]),
    ]
