"""Tables 1 and 2 of Vocaturo, Zumpano, Giallombardo and Miglionico (SEBD 2021), rebuilt on PH2."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import f1_score, roc_auc_score
from sklearn.model_selection import StratifiedKFold

from ciffnet.baselines.features import describer
from ciffnet.baselines.ph2 import COMMON, DYSPLASTIC, MELANOMA, read_ph2
from ciffnet.baselines.regions import draw_regions
from ciffnet.baselines.selection import PAPER_METHODS, Outcome, Trial, run_trials
from ciffnet_support.atomic import write_text
from ciffnet_support.errors import InputError, counted
from ciffnet_support.outputs import guard_outputs
from ciffnet_support.paths import PathLike
from tfrecords_tools.delimited import to_csv, to_markdown

REPEATS = 3
_FOLDS = 10
_NOISE = 0.01  # the standard deviation of a twin's pixels from its original's
_TASKS = {"melanoma vs dysplastic": (MELANOMA, DYSPLASTIC), "dysplastic vs common": (DYSPLASTIC, COMMON)}
_MEASURES = ("correctness", "sensitivity", "specificity", "f_score", "cpu_seconds", "auc")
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
    features, originals = describer(backbone, seed, depths), len(data.names)
    suffix = f"+{features.name}" if backbone else ""
    names = f"tables{suffix}.csv", f"tables{suffix}.md", f"regions{suffix}.png"
    table, summary, picture = places = [Path(out, name) for name in names]
    # `out` may lie inside the PH2 folder, where an earlier run's results are no inputs.
    inputs = [file for file in Path(ph2).rglob("*.*") if file.name.upper().startswith(("IMD", "PH2"))]
    guard_outputs(files={f"--out's {place.name}": place for place in places}, inputs=inputs)
    origin = np.append(np.arange(originals), np.flatnonzero(data.diagnosis == MELANOMA))

    def image(row: int) -> np.ndarray:
        plain = data.image(origin[row], features.size)
        return plain + (row >= originals) * np.random.default_rng([seed, row]).normal(0, _NOISE, plain.shape)

    bags, diagnosis = features.bags(image, len(origin)), data.diagnosis[origin]
    rows: list[dict[str, object]] = []
    for task, classes in _TASKS.items():
        labels, used = (diagnosis == classes[0]).astype(int), np.flatnonzero(np.isin(diagnosis, classes))
        for method, figures in _PUBLISHED[task].items():
            rows.append({"task": task, "method": method, "protocol": "published"})
            rows[-1] |= dict(zip(_MEASURES, figures, strict=False))
        for protocol in ("paper", "clean") if MELANOMA in classes else ("paper and clean",):
            group = np.arange(len(origin)) if protocol == "paper" else origin
            trials = [trial for n in range(repeats) for trial in _trials(used, labels, group, seed + n)]
            results = list(
                zip(trials, run_trials(trials, bags, labels, features.components, False, seed), strict=True)
            )
            for method in PAPER_METHODS:
                own = [result for result in results if result[0].method == method]
                each = pd.DataFrame(_measure(own[n : n + _FOLDS], labels) for n in range(0, len(own), _FOLDS))
                rows.append({"task": task, "method": method, "protocol": protocol, **each.mean()})
                rows[-1] |= {
                    **each.std().add_suffix("_sd"),
                    "collapsed_fits": sum(o.collapsed for _, o in own),
                }
            if protocol == "clean":
                first = results[: len(results) // repeats]
                draw_regions(first, image, data.names, labels, features, picture)
    frame = pd.DataFrame(rows)
    write_text(table, to_csv(frame))
    sections = [f"## {title}\n\n{to_markdown(header, lines)}" for header, lines, title in as_tables(frame)]
    page = [f"# PH2, {features.name} features, {counted(repeats, 'repeat')}\n", _PROTOCOLS + "\n", *sections]
    write_text(summary, "\n".join(page))
    return frame


def _trials(used: np.ndarray, labels: np.ndarray, group: np.ndarray, seed: int) -> Iterator[Trial]:
    """Split the rows that head a group. A twin then trains wherever its original does."""
    heads = used[group[used] == used]
    for train, test in StratifiedKFold(_FOLDS, shuffle=True, random_state=seed).split(heads, labels[heads]):
        for method in PAPER_METHODS:
            yield Trial(method, used[np.isin(group[used], heads[train])], heads[test], group)


def _measure(results: Sequence[tuple[Trial, Outcome]], labels: np.ndarray) -> dict[str, float]:
    truth = np.concatenate([labels[trial.test] for trial, _ in results]) == 1
    called = np.concatenate([outcome.scores for _, outcome in results]) >= 0
    sensitivity, specificity = 100 * called[truth].mean(), 100 * (~called[~truth]).mean()
    figures = (
        (sensitivity + specificity) / 2,  # plain accuracy, where the classes are equal as in the paper
        sensitivity,
        specificity,
        100 * f1_score(truth, called),
        np.mean([outcome.cpu_seconds for _, outcome in results]),
        np.mean([roc_auc_score(labels[trial.test], outcome.scores) for trial, outcome in results]),
    )
    return dict(zip(_MEASURES, np.array(figures).tolist(), strict=True))


def as_tables(frame: pd.DataFrame) -> Iterator[tuple[list[str], list[list[str]], str]]:
    """The header, rows and title of each table."""

    def cell(row: pd.Series, name: str) -> str:
        digits = 3 if name in ("auc", "cpu_seconds") else 2
        spread = (
            ""
            if pd.isna(row[f"{name}_sd"]) or name == "cpu_seconds"
            else f" ± {row[f'{name}_sd']:.{digits}f}"
        )
        return "-" if pd.isna(row[name]) else f"{row[name]:.{digits}f}{spread}"

    header = [
        "method",
        "protocol",
        "correctness %",
        "sensitivity %",
        "specificity %",
        "F-score %",
        "CPU s",
        "AUC",
    ]
    for number, task in enumerate(_TASKS, start=1):
        part = frame[frame["task"] == task].sort_values("method", kind="stable")
        lines = [
            [r["method"], r["protocol"], *(cell(r, name) for name in _MEASURES)] for _, r in part.iterrows()
        ]
        yield header, lines, f"Table {number}: {task}"
