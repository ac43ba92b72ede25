"""Tables 1 and 2 of Vocaturo, Zumpano, Giallombardo and Miglionico (SEBD 2021), rebuilt on PH2."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import f1_score, roc_auc_score
from sklearn.model_selection import StratifiedKFold

from ciffnet.baselines.features import Images, describer
from ciffnet.baselines.ph2 import COMMON, DYSPLASTIC, MELANOMA, PH2, read_ph2
from ciffnet.baselines.regions import draw_regions
from ciffnet.baselines.selection import PAPER_METHODS, Fitting, Result, Trial, of_method, run_trials
from tfrecords_tools._support.errors import InputError, counted
from tfrecords_tools._support.files import PathLike, write_text
from tfrecords_tools._support.outputs import ResultsFolder
from tfrecords_tools.delimited import to_csv, to_markdown

REPEATS = 3
_FOLDS = 10
_NOISE = 0.01  # the standard deviation of a twin's pixels from its original's
# Each task's positive diagnosis, and its negative one.
_TASKS = {"melanoma vs dysplastic": (MELANOMA, DYSPLASTIC), "dysplastic vs common": (DYSPLASTIC, COMMON)}
_HEADINGS = {
    "correctness": "correctness %",
    "sensitivity": "sensitivity %",
    "specificity": "specificity %",
    "f_score": "F-score %",
    "cpu_seconds": "CPU s",
    "auc": "AUC",
}
# The paper's figures are in the order of those headings. It gives no AUC.
_PUBLISHED = {
    "melanoma vs dysplastic": {
        "DC-SMIL": (70.00, 69.30, 71.81, 69.09, 0.66),
        "MIL-RL": (86.25, 91.08, 82.12, 87.01, 1.20),
        "SVM": (69.38, 69.65, 69.87, 68.68, 2.05),
        "SVM-RBF": (86.25, 87.88, 85.95, 87.52, 0.03),
    },
    "dysplastic vs common": {
        "DC-SMIL": (59.38, 59.73, 59.88, 57.61, 0.58),
        "MIL-RL": (59.38, 31.77, 87.06, 42.77, 1.71),
        "SVM": (58.13, 43.67, 73.48, 48.57, 2.13),
        "SVM-RBF": (51.88, 58.92, 46.47, 53.74, 0.03),
    },
}
_PROTOCOLS = (
    "The paper's protocol doubles the melanomas with noise before it splits, so a test image's twin can be "
    "in training. The clean one doubles inside the training folds and tests on originals; its correctness "
    "is balanced accuracy. Without melanomas, the two are the same. Ours are means ± standard deviations "
    "over repeated 10-fold splits, with C chosen inside the training folds. CPU time is one fit's, and the "
    "published one is from another machine."
)


def ph2_baselines(
    ph2: PathLike,
    out: PathLike,
    *,
    backbone: str | None = None,
    depths: int = 1,
    repeats: int = REPEATS,
    seed: int = 0,
) -> pd.DataFrame:
    """Write both tables, and return them as one frame. The arguments are `ciffnet baselines`' flags."""
    if repeats < 1 or not 0 <= seed < 2**31 or Path(out).is_file():
        raise InputError("--repeats must be 1 or more, --seed 0 or more, and --out a folder.")
    data = read_ph2(Path(ph2))
    if np.bincount(data.diagnosis, minlength=3).min() < _FOLDS:
        raise InputError(f"{_FOLDS} folds need {_FOLDS} images of each of PH2's three diagnoses.")
    features = describer(backbone, seed, depths)
    suffix = f"+{features.name}" if backbone else ""
    table_file, page_file, regions_file = f"tables{suffix}.csv", f"tables{suffix}.md", f"regions{suffix}.png"
    written = ResultsFolder(Path(out), f"tables{suffix}.json", (table_file, page_file, regions_file))
    written.guard()

    doubled = _WithTwins(data, features.size, seed)
    bags = features.bags(doubled.image, len(doubled.original))
    fitting = Fitting(features.components, by_auc=False, seed=seed)
    rows = []
    for task, diagnoses in _TASKS.items():
        labels = (doubled.diagnosis == diagnoses[0]).astype(int)
        used = np.flatnonzero(np.isin(doubled.diagnosis, diagnoses))
        rows += _published_rows(task)
        for protocol, group in doubled.groups_by_protocol(diagnoses).items():
            trials: list[Trial] = []
            for repeat in range(repeats):
                trials += _trials(used, labels, group, seed + repeat)
            results = list(zip(trials, run_trials(trials, bags, labels, fitting), strict=True))
            for method in PAPER_METHODS:
                figures = _over_repeats(of_method(results, method), labels)
                rows.append({"task": task, "method": method, "protocol": protocol, **figures})
            if protocol == "clean":
                shown = results[: len(results) // repeats], Images(data.names, labels, doubled.image)
    frame, title = pd.DataFrame(rows), f"PH2, {features.name} features, {counted(repeats, 'repeat')}"
    with written.writing({"features": features.name, "repeats": repeats, "seed": seed}) as scratch:
        write_text(scratch / table_file, to_csv(frame))
        write_text(scratch / page_file, _as_page(frame, title))
        draw_regions(*shown, features, scratch / regions_file)
    return frame


class _WithTwins:
    """PH2's images, followed by a noisy twin of each melanoma, with which the paper balances its classes."""

    def __init__(self, data: PH2, size: int, seed: int) -> None:
        self._data = data
        self._size = size
        self._seed = seed
        # The image that each row is, or is the twin of.
        self.original = np.append(np.arange(len(data.names)), np.flatnonzero(data.diagnosis == MELANOMA))
        self.diagnosis = data.diagnosis[self.original]

    def image(self, row: int) -> np.ndarray:
        plain = self._data.image(self.original[row], self._size).astype(float)
        if row == self.original[row]:
            return plain
        return plain + np.random.default_rng([self._seed, row]).normal(0, _NOISE, plain.shape)

    def groups_by_protocol(self, diagnoses: tuple[int, int]) -> dict[str, np.ndarray]:
        """The rows that a split keeps together. The paper's protocol lets a twin part from its original."""
        if MELANOMA not in diagnoses:
            return {"paper and clean": self.original}
        return {"paper": np.arange(len(self.original)), "clean": self.original}


def _published_rows(task: str) -> list[dict[str, object]]:
    rows: list[dict[str, object]] = []
    for method, values in _PUBLISHED[task].items():
        figures = dict(zip(_HEADINGS, values, strict=False))
        rows.append({"task": task, "method": method, "protocol": "published", **figures})
    return rows


def _trials(used: np.ndarray, labels: np.ndarray, group: np.ndarray, seed: int) -> Iterator[Trial]:
    """Split the rows that head a group. A twin then trains wherever its original does."""
    heads = used[group[used] == used]
    for train, test in StratifiedKFold(_FOLDS, shuffle=True, random_state=seed).split(heads, labels[heads]):
        for method in PAPER_METHODS:
            yield Trial(method, used[np.isin(group[used], heads[train])], heads[test], group)


def _over_repeats(results: Sequence[Result], labels: np.ndarray) -> dict[str, object]:
    """The mean and standard deviation of one method's figures. The results are in order of repeat."""
    starts = range(0, len(results), _FOLDS)
    by_repeat = pd.DataFrame(_measure(results[start : start + _FOLDS], labels) for start in starts)
    collapsed = sum(outcome.collapsed for _, outcome in results)
    return {**by_repeat.mean(), **by_repeat.std().add_suffix("_sd"), "collapsed_fits": collapsed}


def _measure(results: Sequence[Result], labels: np.ndarray) -> dict[str, float]:
    """The figures of one repeat's folds."""
    positive = np.concatenate([labels[trial.test] for trial, _ in results]) == 1
    called = np.concatenate([outcome.scores for _, outcome in results]) >= 0
    sensitivity = 100 * called[positive].mean()
    specificity = 100 * (~called[~positive]).mean()
    aucs = [roc_auc_score(labels[trial.test], outcome.scores) for trial, outcome in results]
    return {
        # This is plain accuracy where the classes are of equal size, as they are in the paper.
        "correctness": (sensitivity + specificity) / 2,
        "sensitivity": sensitivity,
        "specificity": specificity,
        "f_score": 100 * f1_score(positive, called),
        "cpu_seconds": float(np.mean([outcome.cpu_seconds for _, outcome in results])),
        "auc": float(np.mean(aucs)),
    }


def _as_page(frame: pd.DataFrame, heading: str) -> str:
    sections = [f"## {title}\n\n{to_markdown(header, lines)}" for header, lines, title in as_tables(frame)]
    return "\n".join([f"# {heading}\n", f"{_PROTOCOLS}\n", *sections])


def as_tables(frame: pd.DataFrame) -> Iterator[tuple[list[str], list[list[str]], str]]:
    """The header, rows and title of each table."""
    header = ["method", "protocol", *_HEADINGS.values()]
    for number, task in enumerate(_TASKS, start=1):
        rows = frame[frame["task"] == task].sort_values("method", kind="stable")
        lines = []
        for _, row in rows.iterrows():
            lines.append([row["method"], row["protocol"], *(_cell(row, name) for name in _HEADINGS)])
        yield header, lines, f"Table {number}: {task}"


def _cell(row: pd.Series, name: str) -> str:
    mean, deviation = row[name], row[f"{name}_sd"]
    digits = 3 if name in ("auc", "cpu_seconds") else 2
    if pd.isna(mean):
        return "-"
    if pd.isna(deviation) or name == "cpu_seconds":
        return f"{mean:.{digits}f}"
    return f"{mean:.{digits}f} ± {deviation:.{digits}f}"
