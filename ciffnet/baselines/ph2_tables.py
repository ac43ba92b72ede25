"""Tables 1 and 2 of Vocaturo, Zumpano, Giallombardo and Miglionico (SEBD 2021), rebuilt on PH2.

The PH2 database (Mendonça et al., 2013) is read as it is distributed.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.metrics import f1_score, roc_auc_score
from sklearn.model_selection import StratifiedKFold

from ciffnet.baselines.cross_validation import PAPER_METHODS, Fold, FoldResult, cross_validate, plot_regions
from ciffnet.baselines.features import LabelledImages, make_extractor
from tfrecords_tools._support.errors import InputError, counted, listing
from tfrecords_tools._support.files import PathLike, write_text
from tfrecords_tools._support.outputs import ResultsFolder
from tfrecords_tools.images import pixels, sources
from tfrecords_tools.tables.cells import numbers
from tfrecords_tools.tables.columns import column_key
from tfrecords_tools.tables.files import TableSource, read_cells
from tfrecords_tools.tables.output import to_csv, to_markdown

REPEATS = 3
COMMON, DYSPLASTIC, MELANOMA = 0, 1, 2  # PH2's codes for its diagnoses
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
    """Rebuild the MIL paper's two tables on PH2, beside its published figures.

    It writes `tables.csv`, `tables.md`, which also explains the protocols, and `regions.png`.

    Args:
        ph2: The unpacked `PH2Dataset` folder, which you must get from its authors.
        out: The folder to write.
        backbone: A pretrained backbone, whose frozen feature map takes the place of colour statistics.
        depths: The number of the backbone's feature maps to join.
        repeats: How often the 10-fold cross-validation is repeated.
        seed: The seed of the splits, and of the noise with which melanomas are doubled.

    Returns:
        Both tables as one frame, with a row for each `task`, `method` and `protocol`. Each metric has a
        column for its mean over the repeats, and one that ends in `_sd` for its standard deviation.

    Examples:
        >>> from ciffnet import api
        >>> tables = api.ph2_baselines("PH2Dataset", "ph2", repeats=1)
        >>> tables["protocol"].unique().tolist()
        ['published', 'paper', 'clean', 'paper and clean']
    """
    if repeats < 1 or not 0 <= seed < 2**31 or Path(out).is_file():
        raise InputError("--repeats must be 1 or more, --seed 0 or more, and --out a folder.")
    data = _read_ph2(Path(ph2))
    if np.bincount(data.diagnosis, minlength=3).min() < _FOLDS:
        raise InputError(f"{_FOLDS} folds need {_FOLDS} images of each of PH2's three diagnoses.")
    extractor = make_extractor(backbone, seed, depths)
    suffix = f"+{extractor.name}" if backbone else ""
    table_file, page_file, regions_file = f"tables{suffix}.csv", f"tables{suffix}.md", f"regions{suffix}.png"
    output = ResultsFolder(Path(out), f"tables{suffix}.json", (table_file, page_file, regions_file))
    output.guard()

    doubled = _WithTwins(data, extractor.size, seed)
    bags = extractor.bags(doubled.image, len(doubled.original))
    rows = []
    for task, diagnoses in _TASKS.items():
        labels = (doubled.diagnosis == diagnoses[0]).astype(int)
        used = np.flatnonzero(np.isin(doubled.diagnosis, diagnoses))
        rows += _published_rows(task)
        for protocol, group in doubled.groups_by_protocol(diagnoses).items():
            folds = [fold for repeat in range(repeats) for fold in _folds(used, labels, group, seed + repeat)]
            results = cross_validate(
                PAPER_METHODS, folds, bags, labels, components=extractor.components, weighted=False, seed=seed
            )
            for method, by_fold in results.items():
                metrics = _metrics_over_repeats(by_fold, labels)
                rows.append({"task": task, "method": method, "protocol": protocol, **metrics})
            if protocol == "clean":  # The plot shows its first repeat.
                plotted = {method: by_fold[:_FOLDS] for method, by_fold in results.items()}
                images = LabelledImages(data.names, labels, doubled.image)

    frame = pd.DataFrame(rows)
    title = f"PH2, {extractor.name} features, {counted(repeats, 'repeat')}"
    with output.writing({"features": extractor.name, "repeats": repeats, "seed": seed}) as scratch:
        write_text(scratch / table_file, to_csv(frame))
        write_text(scratch / page_file, _as_page(frame, title))
        plot_regions(plotted, images, extractor, scratch / regions_file)
    return frame


class _PH2(NamedTuple):
    """The database's images, in the order of their names."""

    names: list[str]
    diagnosis: np.ndarray
    files: list[bytes]

    def image(self, row: int, size: int) -> np.ndarray:
        """The whole frame, from 0 to 1."""
        try:
            return np.asarray(pixels.square(self.files[row], size, "squash"), np.float32) / 255
        except (OSError, ValueError) as error:
            raise InputError(f"The image {self.names[row]} cannot be read: {error}") from None


def _read_ph2(folder: Path) -> _PH2:
    table = _find_table(folder)
    cells = read_cells(TableSource(table.stem, table), ["name"]).rename(columns=column_key)
    if "clinical_diagnosis" not in cells:
        raise InputError(f"{table} has no column Clinical Diagnosis.")
    cells = cells[cells["name"].str.fullmatch(r"(?i)IMD\d+")]  # A legend follows the rows.
    cells = cells.sort_values("name", key=lambda names: names.str.upper())
    diagnosis = numbers(cells["clinical_diagnosis"])
    bad = cells["name"][~diagnosis.isin([COMMON, DYSPLASTIC, MELANOMA]) | cells["name"].duplicated()]
    if len(bad):
        raise InputError(f"{table} needs one diagnosis of 0, 1 or 2 for {listing(bad)}.")
    names = cells["name"].tolist()
    with sources.open_source(folder) as files:
        found = sources.match(names, files)
        if missing := [name for name, file in zip(names, found, strict=True) if not file]:
            raise InputError(f"{folder} lacks the images {listing(missing)}.")
        return _PH2(names, diagnosis.to_numpy(int), [file.read() for file in found if file])


def _find_table(folder: Path) -> Path:
    """The table may be one folder further down, as it is where the archive was unpacked."""
    for path in [*sorted(folder.glob("*")), *sorted(folder.glob("*/*"))]:
        if path.name.lower() == "ph2_dataset.txt":
            return path
    raise InputError(f"--ph2: found no PH2_dataset.txt in {folder}. Give the unpacked PH2Dataset folder.")


class _WithTwins:
    """PH2's images, followed by a noisy twin of each melanoma, with which the paper balances its classes."""

    def __init__(self, data: _PH2, size: int, seed: int) -> None:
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


def _folds(used: np.ndarray, labels: np.ndarray, group: np.ndarray, seed: int) -> Iterator[Fold]:
    """Split the first rows of the groups. A twin in its original's group then trains wherever that does."""
    firsts = used[group[used] == used]
    splitter = StratifiedKFold(_FOLDS, shuffle=True, random_state=seed)
    for train, test in splitter.split(firsts, labels[firsts]):
        yield Fold(used[np.isin(group[used], firsts[train])], firsts[test], group)


def _metrics_over_repeats(results: Sequence[FoldResult], labels: np.ndarray) -> dict[str, object]:
    """The mean and standard deviation of one method's metrics. The results are in order of repeat."""
    starts = range(0, len(results), _FOLDS)
    by_repeat = pd.DataFrame(_metrics(results[start : start + _FOLDS], labels) for start in starts)
    collapsed = sum(result.collapsed for result in results)
    return {**by_repeat.mean(), **by_repeat.std().add_suffix("_sd"), "collapsed_fits": collapsed}


def _metrics(results: Sequence[FoldResult], labels: np.ndarray) -> dict[str, float]:
    """The metrics of one repeat's folds."""
    positive = np.concatenate([labels[result.fold.test] for result in results]) == 1
    predicted = np.concatenate([result.scores for result in results]) >= 0
    sensitivity = 100 * predicted[positive].mean()
    specificity = 100 * (~predicted[~positive]).mean()
    aucs = [roc_auc_score(labels[result.fold.test], result.scores) for result in results]
    return {
        # This is plain accuracy where the classes are of equal size, as they are in the paper.
        "correctness": (sensitivity + specificity) / 2,
        "sensitivity": sensitivity,
        "specificity": specificity,
        "f_score": 100 * f1_score(positive, predicted),
        "cpu_seconds": float(np.mean([result.cpu_seconds for result in results])),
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
