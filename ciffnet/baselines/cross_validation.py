"""Cross-validation of the baselines: fitting each method on each fold, and plotting what it found.

The scaling and C are chosen on a fold's training bags alone.
"""

import time
import warnings
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from joblib import Parallel, delayed
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from ciffnet.baselines.bags import BagClassifier, BagScaler
from ciffnet.baselines.dcsmil import DCSMIL
from ciffnet.baselines.features import GRID, FeatureExtractor, LabelledImages
from ciffnet.baselines.svm import MILRL, MISVM, BagSVM, CollapseWarning
from tfrecords_tools._support.errors import counted
from tfrecords_tools._support.files import atomic_write
from tfrecords_tools._support.messages import warn
from tfrecords_tools._support.terminal import progress
from tfrecords_tools.folds import balanced_split

PAPER_METHODS = ("DC-SMIL", "MIL-RL", "SVM", "SVM-RBF")
METHODS = (*PAPER_METHODS, "mi-SVM")
_INNER_FOLDS = 3
_ENOUGH_BAGS = 150  # With this many bags of each class, validating on one inner fold is enough.
_PLOTTED_METHODS = ("DC-SMIL", "MIL-RL")
_PLOTTED_IMAGES = 6


class Fold(NamedTuple):
    """The rows to train and to test on. Bags of one `group` stay together when C is chosen."""

    train: np.ndarray
    test: np.ndarray
    group: np.ndarray


class FoldResult(NamedTuple):
    """What one method gave on one fold."""

    fold: Fold
    scores: np.ndarray  # of the test bags, in standard deviations of the training bags' scores
    top_instances: np.ndarray  # the instance that scores highest in each test bag
    C: float
    collapsed: bool
    cpu_seconds: float  # of the final fit
    converged: bool  # in every fit, those that chose C included


def cross_validate(
    methods: Sequence[str],
    folds: Sequence[Fold],
    bags: np.ndarray,
    labels: np.ndarray,
    *,
    components: int | None,
    weighted: bool,
    seed: int,
) -> dict[str, list[FoldResult]]:
    """Fit each method on each fold, on all cores.

    Args:
        methods: Names from `METHODS`.
        folds: The splits of the bags.
        bags: An array of shape (bags, instances, features).
        labels: 0 or 1 for each bag.
        components: The number of principal components that `BagScaler` keeps, or None for no PCA.
        weighted: Whether to balance the classes by weights and choose C by AUC. Otherwise there are no
            weights, and C is chosen by balanced accuracy.
        seed: The seed of the inner folds, on which C is chosen.

    Returns:
        Each method's results, in the order of the folds.
    """
    pairs = [(method, fold) for fold in folds for method in methods]
    jobs = (delayed(_fit_fold)(*pair, bags, labels, components, weighted, seed) for pair in pairs)
    results: dict[str, list[FoldResult]] = {method: [] for method in methods}
    with progress("Fitting baselines", len(pairs)) as advance:
        for (method, _), result in zip(pairs, Parallel(n_jobs=-1, return_as="generator")(jobs), strict=True):
            results[method].append(result)
            advance(1)
    for method, by_fold in results.items():
        if failures := sum(not result.converged for result in by_fold):
            warn(
                f"{method}'s solver did not converge in {counted(failures, 'fold')}, so it may score too low."
            )
    return results


def _fit_fold(
    method: str,
    fold: Fold,
    bags: np.ndarray,
    labels: np.ndarray,
    components: int | None,
    weighted: bool,
    seed: int,
) -> FoldResult:
    scaler = BagScaler(components).fit(bags[fold.train])
    train_bags = scaler.transform(bags[fold.train])
    test_bags = scaler.transform(bags[fold.test])
    train_labels = labels[fold.train]
    inner_folds = _inner_folds(fold.group[fold.train], train_labels, seed)
    # This may be a worker process, whose warnings the caller never gets, so the result reports these two.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore", CollapseWarning)
        warnings.simplefilter("always", ConvergenceWarning)
        C = _choose_C(method, train_bags, train_labels, inner_folds, weighted)
        started = time.process_time()
        model = _make_model(method, C, weighted).fit(train_bags, train_labels)
        seconds = time.process_time() - started
    others = [warning for warning in caught if not issubclass(warning.category, ConvergenceWarning)]
    for warning in others:
        warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
    return FoldResult(
        fold=fold,
        scores=model.decision_function(test_bags) / (model.decision_function(train_bags).std() + 1e-9),
        top_instances=np.array([scores.argmax() for scores in model.instance_scores(test_bags)]),
        C=float(C),
        collapsed=getattr(model, "collapsed_", False),
        cpu_seconds=seconds,
        converged=len(others) == len(caught),
    )


def _make_model(method: str, C: float, weighted: bool) -> BagClassifier:
    classes = {"DC-SMIL": DCSMIL, "MIL-RL": MILRL, "mi-SVM": MISVM, "SVM": BagSVM, "SVM-RBF": BagSVM}
    model = classes[method](C, class_weight="balanced" if weighted else None)
    return model.set_params(kernel="rbf") if method == "SVM-RBF" else model


def _inner_folds(group: np.ndarray, labels: np.ndarray, seed: int) -> list[np.ndarray]:
    """A mask for each inner fold that can be held out, because it and the rest both have both classes."""
    assigned = balanced_split(group, labels, _INNER_FOLDS, seed)
    masks = [assigned == number for number in range(_INNER_FOLDS)]
    usable = [mask for mask in masks if len(set(labels[mask])) == len(set(labels[~mask])) == 2]
    return usable[:1] if np.bincount(labels).min() >= _ENOUGH_BAGS else usable


def _choose_C(
    method: str, bags: list[np.ndarray], labels: np.ndarray, inner_folds: list[np.ndarray], weighted: bool
) -> float:
    """The C that does best on the inner folds, each held out in turn."""

    def validation_score(C: float, held_out: np.ndarray) -> float:
        training = ~held_out
        if method == "DC-SMIL" and C * _positive_weight(labels[training], weighted) <= 1.001:
            return 0.0
        model = _make_model(method, C, weighted).fit(list(compress(bags, training)), labels[training])
        scores = model.decision_function(list(compress(bags, held_out)))
        if weighted:
            return roc_auc_score(labels[held_out], scores)
        return balanced_accuracy_score(labels[held_out], scores >= 0)

    grid = _grid_of_C(method, _positive_weight(labels, weighted))
    return max(grid, key=lambda C: sum(validation_score(C, held_out) for held_out in inner_folds))


def _positive_weight(labels: np.ndarray, weighted: bool) -> float:
    """The positive bags' total weight. DC-SMIL is unbounded unless C exceeds its inverse."""
    return len(labels) / 2 if weighted else labels.sum()


def _grid_of_C(method: str, positive_weight: float) -> list[float]:
    if method == "DC-SMIL":
        near_the_bound = [2 / positive_weight, 4 / positive_weight]
        return near_the_bound + [C for C in (0.1, 1, 10) if C * positive_weight > 4]
    return [0.1, 1, 10, 100] if method == "SVM-RBF" else [0.01, 0.1, 1, 10]


def plot_regions(
    results: dict[str, list[FoldResult]], images: LabelledImages, extractor: FeatureExtractor, path: Path
) -> None:
    """Plot the highest-scoring held-out images, with the cell that gave each score outlined."""
    figure = Figure(figsize=(2 * _PLOTTED_IMAGES, 5.2), layout="constrained")
    figure.suptitle(f"The region that gave each score: top held-out images, {extractor.name} features")
    rows_of_panels = figure.subplots(len(_PLOTTED_METHODS), _PLOTTED_IMAGES)
    for method, panels in zip(_PLOTTED_METHODS, rows_of_panels, strict=True):
        scored: list[tuple[float, int, int]] = []
        for result in results[method]:
            scored += zip(result.scores, result.fold.test, result.top_instances, strict=True)
        for axes in panels:
            axes.set(xticks=[], yticks=[], frame_on=False)
        panels[0].set_ylabel(method)
        for axes, (score, row, instance) in zip(panels, sorted(scored, reverse=True), strict=False):
            axes.imshow(np.clip(images.read(row), 0, 1), extent=(0, GRID, GRID, 0))
            down, across = extractor.cells[instance]
            axes.add_patch(Rectangle((across, down), 1, 1, fill=False, color="lime", linewidth=2))
            label = "positive" if images.labels[row] else "negative"
            title = f"{images.names[row][-24:]}\n{label}, score {score:+.2f}"
            axes.set_title(title, fontsize=9, parse_math=False)
    with atomic_write(path) as draft:
        figure.savefig(draft, format="png", dpi=90)
