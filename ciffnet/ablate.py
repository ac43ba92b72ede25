"""`ablate`: trains the rows of one of the paper's tables on the same folds, and compares them."""

if __name__ == "__main__":  # This comes before the imports, so that `--help` is quick.
    from ciffnet.cli import run_alone

    run_alone("ablate")

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from ciffnet import backend
from ciffnet.config import Config, check_backbone, read_settings
from ciffnet.data.metadata import has_diagnoses
from ciffnet.evaluation import notes
from ciffnet.evaluation.comparison import WHY_NO_INTERVAL, Comparison
from ciffnet.evaluation.metrics import confusion, fold_aucs
from ciffnet.evaluation.score_files import in_fixed_order
from ciffnet.reporting import published
from ciffnet.reporting.ablation import TITLES, ablation_folder, write_ablation
from ciffnet.runs import migrations
from ciffnet.runs.folder import Run
from ciffnet.train import train
from tfrecords_tools._support.arguments import as_names
from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools._support.files import PathLike, as_paths
from tfrecords_tools._support.messages import logger
from tfrecords_tools.records import Records

_BASELINE = {"mksa": False, "comparator": "none", "cff": False, "ccff": False}
# Each row is the baseline with these settings changed.
_TABLE_1: dict[str, dict[str, Any]] = {
    "Baseline": {},
    "MKSA": {"mksa": True},
    "CFF": {"cff": True},
    "CCFF with 1 BFU": {"ccff": True, "bfus": 1},
    "CCFF": {"ccff": True},
    "CFF + CCFF": {"cff": True, "ccff": True},
    "MKSA + CFF": {"mksa": True, "cff": True},
    "MKSA + CCFF": {"mksa": True, "ccff": True},
    "MKSA + CFF + CCFF": {"mksa": True, "cff": True, "ccff": True},
}
_TABLE_2: dict[str, dict[str, Any]] = {
    "Baseline": {},
    "SE-Net": {"comparator": "se"},
    "CBAM": {"comparator": "cbam"},
    "CIFF-Net": _TABLE_1["MKSA + CFF + CCFF"],
}
_RIVALS = {"CI-Net": "ci-net", "Taxonomies": "taxonomies", "L-CNN-style": "l-cnn", "MB-DCNN": "mb-dcnn"}
_NO_CONTEXT = {"cff": False, "ccff": False}


class Row(NamedTuple):
    """A row of a table. One that could not be measured has no predictions, and only the paper's figures."""

    name: str
    predictions: pd.DataFrame | None
    gain_over: str | None = None
    paper: published.Published | None = None


def ablate(
    study: str,
    records: PathLike,
    out: PathLike,
    *,
    backbone: str | Sequence[str] = (),
    fold: int | str = "all",
    config: PathLike | None = None,
    extra: PathLike | Sequence[PathLike] | None = None,
    dry_run: bool = False,
    tensorboard: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Reproduce one of the paper's tables. The same call again resumes, and studies in one folder share runs.

    Args:
        study: "table1" for the modules, "table2" for the rivals, "context" for the number of context
            images, or "phases" for the gain from each phase.
        records: Labelled records.
        out: The folder for the runs, and for the table as CSV, LaTeX and JSON.
        backbone: One backbone's name or several, which each get all the rows. The default is the config's.
        fold: The fold to hold out, or "all" for each in turn.
        config: A recipe's name or a TOML file of settings.
        extra: More labelled records, for phase 1 alone.
        dry_run: Only print estimates of memory, disk space and time for the whole model, which is one row.
        tensorboard: Whether each run logs its epochs for TensorBoard.
        **settings: Any settings, which override `config` in every row.

    Returns:
        The `study`, its `rows` and its `notes`. In a row, the keys that start with `paper_` hold the paper's
        figures, and the others ours.

    Example:
        ```python
        result = api.ablate("table1", "records/train", "ablation", config="paper_b5")
        print(pd.DataFrame(result["rows"])[["row", "auc", "paper_auc"]])
        ```
    """
    if study not in TITLES:
        raise InputError(f"There is no study {study!r}. The studies are {listing(TITLES)}.")
    data = [Records(path) for path in (records, *as_paths(extra or ()))]
    names = as_names(backbone, "backbone")
    if len(set(map(_slug, names))) < len(names):
        raise InputError(
            f"--backbone has one name twice: {listing(names)}. Give each once, or rename a file."
        )
    each = [
        _Runs(data, Path(out), fold, config, tensorboard, settings | chosen)
        for chosen in [{"backbone": name} for name in names] or [{}]
    ]
    ablation_folder(Path(out), study).guard([config])
    backend.load()
    for runs in each:
        _check(study, runs)

    result: dict[str, Any] = {"study": study, "rows": [], "notes": []}
    for runs in each:
        if dry_run:
            runs.estimate(_TABLE_2["CIFF-Net"] if study in ("table1", "table2") else {})
            continue
        rows = _STUDIES[study](runs)
        result["rows"] += [{"backbone": runs.config.backbone} | one for one in _measure(rows)]
    if not dry_run:
        result["notes"] = _notes(study, each[0], result["rows"])
        write_ablation(result, Path(out))
    return result


@dataclass
class _Runs:
    """Trains the runs of one backbone. A run's folder is named after its modules, so studies share it."""

    data: Sequence[Records]  # the records, and then those of --extra
    out: Path
    fold: int | str
    config_file: PathLike | None
    tensorboard: bool
    given: dict[str, Any]
    trained: dict[str, Run] = field(default_factory=dict)

    def settings(self, architecture: str = "ciff-net") -> dict[str, Any]:
        from_file = {}
        if self.config_file:
            from_file = read_settings(Path(self.config_file), architecture)
            from_file = migrations.config_file(from_file, self.config_file)
        # The paper has no `contrast`, which would otherwise count towards CCFF's gain.
        return {"contrast": False, "cache_dir": str(self.out / "cache")} | from_file | self.given

    def resolved(self, settings: Mapping[str, Any]) -> Config:
        """Complete some settings as `train` would, and refuse those that it would refuse."""
        from ciffnet.models.custom import as_settings
        from ciffnet.training.settings import resolve_settings

        return resolve_settings(self.data[0], None, as_settings(settings)[0], None)

    @cached_property
    def config(self) -> Config:
        return self.resolved(self.settings())

    @property
    def has_siblings(self) -> bool:
        return self.data[0].manifest.patients < len(self.data[0])

    def ciff_net(self, changes: Mapping[str, Any]) -> Run:
        """Train CIFF-Net with some settings changed. Its phase 1 is that of the same run with no context."""
        config = self.config.updated(changes)
        modules = [name for name in ("mksa", "cff", "ccff") if getattr(config, name)]
        modules += [config.comparator] * (config.comparator != "none") + ["1-bfu"] * ("bfus" in changes)
        settings = self.settings() | dict(changes)
        if config.has_context:
            without = {key: value for key, value in changes.items() if key != "bfus"} | _NO_CONTEXT
            # The run would otherwise take these from the one that it starts from.
            settings |= {"cff": config.cff, "ccff": config.ccff, "init_from": self.ciff_net(without).path}
        return self._train("-".join(modules) or "baseline", settings)

    def rival_settings(self, architecture: str) -> dict[str, Any]:
        """Unless the config has its own for a rival, each phase gets phase 1's epochs and learning rate."""
        from ciffnet.training.phases import phases_of

        settings, shared = self.settings(architecture), self.settings()
        for key in "epochs", "learning_rates":
            if key in shared and settings[key] == shared[key]:
                settings[key] = [shared[key][0]] * len(phases_of(Config(architecture=architecture)))
        return settings | {"architecture": architecture}

    def rival(self, architecture: str) -> Run:
        return self._train(architecture, self.rival_settings(architecture))

    def estimate(self, changes: Mapping[str, Any]) -> None:
        self._train("dry-run", self.settings() | dict(changes) | {"dry_run": True})

    def _train(self, name: str, settings: Mapping[str, Any]) -> Run:
        if name not in self.trained:
            path = self.out / "runs" / _slug(self.config.backbone) / name
            if not settings.get("dry_run"):
                logger.info(f"Run {path}:")
            records, *extra = (one.path for one in self.data)
            self.trained[name] = train(
                records, path, fold=self.fold, extra=extra, tensorboard=self.tensorboard, **settings
            )
        return self.trained[name]

    def scores(self, run: Run, phase: int | None = None) -> pd.DataFrame:
        return run.out_of_fold(run.trained(self.fold, phase))

    def why_left_out(self, row: str) -> str | None:
        """Say what the records lack for a row of Table II, if anything."""
        if row == "CIFF-Net" and not self.has_siblings:
            return "patients with several lesions"
        if row == "Taxonomies" and not any(has_diagnoses(one.rows) for one in self.data):
            return "diagnoses"
        if row == "MB-DCNN" and not any((one.rows["mask_hash"] != "").any() for one in self.data):
            return "lesion masks"
        return None


def _slug(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", Path(name).name.lower()).strip("-")


def _check(study: str, runs: _Runs) -> None:
    """Refuse, before anything is trained, a study whose rows would not mean what their names say."""
    config, records = runs.config, runs.data[0]
    varies_extractor = study in ("table1", "table2")
    if fixed := [key for key in _BASELINE if varies_extractor and key in runs.given]:
        raise InputError(f"{study} sets {listing(fixed)} for each of its rows. Leave that out.")
    if config.architecture != "ciff-net" or config.fusion:
        raise InputError(
            "The paper's tables choose the architecture and the fusion. Leave those settings out."
        )
    if study != "table2" and not runs.has_siblings:
        raise InputError(f"{study} measures context, but no patient in {records.path} has two lesions.")
    if not (varies_extractor or config.has_context):
        raise InputError(f"{study} measures context, so it needs the setting cff or ccff.")
    if records.manifest.size:
        check_backbone(config)
    if varies_extractor and not records.manifest.size:
        raise InputError(f"{study} compares layers that read images, and {records.path} has no images.")
    if varies_extractor and not config.epochs[0]:
        raise InputError(
            f"{study} compares layers that learn in phase 1, which has no epochs here. Give it some with "
            "--epochs, or use another recipe, such as paper_b3."
        )
    if study == "table2":
        for architecture in _RIVALS.values():
            runs.resolved(runs.rival_settings(architecture))


def _table_1(runs: _Runs) -> list[Row]:
    rows = []
    for name, changes in _TABLE_1.items():
        scores = runs.scores(runs.ciff_net(_BASELINE | changes))
        rows.append(Row(name, scores, "Baseline", published.of_table_1(name, runs.config.backbone)))
    return rows


def _table_2(runs: _Runs) -> list[Row]:
    rows = []
    for name in *_TABLE_2, *_RIVALS:
        scores = None
        if not runs.why_left_out(name):
            run = runs.rival(_RIVALS[name]) if name in _RIVALS else runs.ciff_net(_BASELINE | _TABLE_2[name])
            scores = runs.scores(run)
        rows.append(Row(name, scores, "Baseline", published.of_table_2(name, runs.config.backbone)))
    return rows


def _context(runs: _Runs) -> list[Row]:
    """As in the paper, one model is trained, and is then given fewer and fewer context images."""
    control, model = runs.ciff_net(_NO_CONTEXT), runs.ciff_net({})
    scores = runs.scores(model)
    columns = {int(name.removeprefix("context_")): name for name in scores if name.startswith("context_")}
    columns |= {0: "masked", model.config.scoring_context: "target"}
    rows = [Row("Trained with no context", runs.scores(control))]
    for count in sorted({*columns, *published.CONTEXT_IMAGES}):
        own = scores.assign(target=scores[columns[count]]) if columns.get(count) in scores else None
        rows.append(
            Row(
                f"Up to {count}" if count else "Masked out",
                own,
                rows[0].name,
                published.CONTEXT_IMAGES.get(count),
            )
        )
    return rows


def _phases(runs: _Runs) -> list[Row]:
    control, model = runs.ciff_net(_NO_CONTEXT), runs.ciff_net({})
    rows = [Row("Phase 1", runs.scores(model, 1))]
    for run, suffix, paper in (model, "", published.PHASE_GAINS), (control, ", no context", {}):
        before = rows[0]
        for phase in 2, 3:
            before = Row(f"Phase {phase}{suffix}", runs.scores(run, phase), before.name, paper.get(phase))
            rows.append(before)
    return rows


_STUDIES = {"table1": _table_1, "table2": _table_2, "context": _context, "phases": _phases}


def _measure(rows: Sequence[Row]) -> list[dict[str, Any]]:
    """Measure all rows on the same resamples of the patients, so that their gains are paired."""
    frames = {
        row.name: row.predictions.set_index("image_name") for row in rows if row.predictions is not None
    }
    images = in_fixed_order(frames[rows[0].name].reset_index().rename(columns={"target": "score"}))
    scores = {name: frame["target"][images["image_name"]].to_numpy() for name, frame in frames.items()}
    compared = Comparison(images, scores)
    measured = []
    for row in rows:
        figures: dict[str, Any] = {"row": row.name}
        if row.name in scores:
            figures |= compared.figures(row.name)
            if row.gain_over and row.gain_over != row.name:
                figures |= {"gain_over": row.gain_over} | compared.gain(row.name, row.gain_over)
            by_fold = fold_aucs(frames[row.name])
            figures |= {"mean_of_folds": by_fold["mean"], "sd_of_folds": by_fold["sd"]}
            figures |= confusion(images["label"], scores[row.name] >= 0.5)
        if row.paper:
            figures["paper_model"] = row.paper.model
            figures |= {f"paper_{name}": value for name, value in row.paper.figures.items()}
        measured.append(figures)
    return measured


def _notes(study: str, runs: _Runs, rows: Sequence[Mapping[str, Any]]) -> list[str]:
    folds = "all folds" if str(runs.fold).lower() == "all" else f"fold {runs.fold}"
    found = [
        f"Our figures are for {folds} of the records '{runs.data[0].path.resolve().name}'. The paper's are "
        "quoted from it, and are for all of ISIC 2020.",
        "The AUC is pooled, and gains are in AUC within folds. Their 95% intervals reflect the sampling of "
        "patients, but not the randomness of training. Sensitivity and specificity are at a score of 0.5.",
    ]
    if not rows[0]["auc_ci"]:
        found.append(f"There are no intervals: {WHY_NO_INTERVAL}.")
    if runs.config.checks_phases:
        found.append("A later phase is kept only where it beat the one before it, so rows can be equal.")
    if runs.config.monitor == "fold":
        found.append(notes.OPTIMISTIC)
    for name in (*_TABLE_2, *_RIVALS) if study == "table2" else ():
        if lacking := runs.why_left_out(name):
            found.append(f"{name} was not trained, since the records have no {lacking}.")
    return found
