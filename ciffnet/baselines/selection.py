"""Each method with its grid of C, chosen on the training bags alone."""

import time
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from joblib import Parallel, delayed
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from ciffnet.baselines.bag_svm import BagSVM
from ciffnet.baselines.bags import BagClassifier, BagScaler
from ciffnet.baselines.dcsmil import DCSMIL
from ciffnet.baselines.milrl import MILRL, MISVM, CollapseWarning
from ciffnet_support.terminal import progress
from tfrecords_tools.folds import balanced_split

PAPER_METHODS = ("DC-SMIL", "MIL-RL", "SVM", "SVM-RBF")
METHODS = (*PAPER_METHODS, "mi-SVM")
_PARTS = 3
_PLENTY = 150  # with this many of each class, one validation third is enough


class Trial(NamedTuple):
    """One method on one fold. Bags of one `group` stay together when C is chosen."""

    method: str
    train: np.ndarray
    test: np.ndarray
    group: np.ndarray


class Outcome(NamedTuple):
    scores: np.ndarray  # of the test bags, in standard deviations of the training bags' scores
    witnesses: np.ndarray  # each test bag's top instance
    C: float
    collapsed: bool
    cpu_seconds: float  # of the final fit


def run_trials(
    trials: Sequence[Trial], bags: Any, labels: np.ndarray, components: int | None, by_auc: bool, seed: int
) -> list[Outcome]:
    """Run them on all cores. C is chosen by AUC, with class weights, or else by balanced accuracy."""
    jobs = (delayed(_run)(trial, bags, labels, components, by_auc, seed) for trial in trials)
    outcomes = []
    with progress("Fitting baselines", len(trials)) as advance:
        for outcome in Parallel(n_jobs=-1, return_as="generator")(jobs):
            outcomes.append(outcome)
            advance(1)
    return outcomes


def _model(method: str, C: float, weighted: bool) -> BagClassifier:
    kinds = {"DC-SMIL": DCSMIL, "MIL-RL": MILRL, "mi-SVM": MISVM, "SVM": BagSVM, "SVM-RBF": BagSVM}
    model = kinds[method](C, class_weight="balanced" if weighted else None)
    return model.set_params(kernel="rbf") if method == "SVM-RBF" else model


def _grid(method: str, positive_weight: float) -> Iterable[float]:
    if method == "DC-SMIL":
        return [
            2 / positive_weight,
            4 / positive_weight,
            *(C for C in (0.1, 1, 10) if C * positive_weight > 4),
        ]
    return (0.1, 1, 10, 100) if method == "SVM-RBF" else (0.01, 0.1, 1, 10)


def _run(
    trial: Trial, bags: Any, labels: np.ndarray, components: int | None, by_auc: bool, seed: int
) -> Outcome:
    scaler = BagScaler(components).fit([bags[n] for n in trial.train])
    train, test = (scaler.transform([bags[n] for n in rows]) for rows in (trial.train, trial.test))
    y = labels[trial.train]
    part = balanced_split(trial.group[trial.train], y, _PARTS, seed)
    usable = [k for k in range(_PARTS) if len(set(y[part == k])) == len(set(y[part != k])) == 2]
    usable = usable[:1] if np.bincount(y).min() >= _PLENTY else usable

    def merit(C: float, k: int) -> float:
        fit, held = ([train[n] for n in np.flatnonzero(side)] for side in (part != k, part == k))
        if trial.method == "DC-SMIL" and C * (len(fit) / 2 if by_auc else y[part != k].sum()) <= 1.001:
            return 0.0
        scores = _model(trial.method, C, by_auc).fit(fit, y[part != k]).decision_function(held)
        return (
            roc_auc_score(y[part == k], scores)
            if by_auc
            else balanced_accuracy_score(y[part == k], scores >= 0)
        )

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", CollapseWarning)  # the outcome reports it
        grid = _grid(trial.method, len(y) / 2 if by_auc else y.sum())
        C = max(grid, key=lambda C: sum(merit(C, k) for k in usable))
        started = time.process_time()
        model = _model(trial.method, C, by_auc).fit(train, y)
        seconds = time.process_time() - started
    return Outcome(
        model.decision_function(test) / (model.decision_function(train).std() + 1e-9),
        np.array([scores.argmax() for scores in model.instance_scores(test)]),
        float(C),
        getattr(model, "collapsed_", False),
        seconds,
    )
