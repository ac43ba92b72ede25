"""Each method with its grid of C, chosen on the training bags alone."""

import time
import warnings
from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
from joblib import Parallel, delayed
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from ciffnet.baselines.bag_svm import BagSVM
from ciffnet.baselines.bags import BagClassifier, BagScaler
from ciffnet.baselines.dcsmil import DCSMIL
from ciffnet.baselines.milrl import MILRL, MISVM, CollapseWarning
from tfrecords_tools._support.errors import counted
from tfrecords_tools._support.messages import warn
from tfrecords_tools._support.terminal import progress
from tfrecords_tools.folds import balanced_split

PAPER_METHODS = ("DC-SMIL", "MIL-RL", "SVM", "SVM-RBF")
METHODS = (*PAPER_METHODS, "mi-SVM")
_PARTS = 3
_PLENTY = 150  # With this many bags of each class, validating on one part is enough.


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
    converged: bool  # in every fit, those that chose C included


class Fitting(NamedTuple):
    """What all the trials of an experiment share."""

    components: int | None  # for the BagScaler
    by_auc: bool  # C is chosen by AUC, with class weights, or else by balanced accuracy, without them.
    seed: int


Result = tuple[Trial, Outcome]


def of_method(results: Sequence[Result], method: str) -> list[Result]:
    return [(trial, outcome) for trial, outcome in results if trial.method == method]


def run_trials(
    trials: Sequence[Trial], bags: np.ndarray, labels: np.ndarray, fitting: Fitting
) -> list[Outcome]:
    """Run them on all cores."""
    jobs = (delayed(_run)(trial, bags, labels, fitting) for trial in trials)
    outcomes = []
    with progress("Fitting baselines", len(trials)) as advance:
        for outcome in Parallel(n_jobs=-1, return_as="generator")(jobs):
            outcomes.append(outcome)
            advance(1)
    failures = Counter(trial.method for trial, one in zip(trials, outcomes, strict=True) if not one.converged)
    for method, folds in failures.items():
        where = counted(folds, "fold")
        warn(f"{method}'s solver did not converge in {where}, so it may score too low.")
    return outcomes


def _model(method: str, C: float, weighted: bool) -> BagClassifier:
    kinds = {"DC-SMIL": DCSMIL, "MIL-RL": MILRL, "mi-SVM": MISVM, "SVM": BagSVM, "SVM-RBF": BagSVM}
    model = kinds[method](C, class_weight="balanced" if weighted else None)
    return model.set_params(kernel="rbf") if method == "SVM-RBF" else model


def _positive_weight(labels: np.ndarray, weighted: bool) -> float:
    """The positive bags' total weight. DC-SMIL is unbounded unless C exceeds its inverse."""
    return len(labels) / 2 if weighted else labels.sum()


def _grid(method: str, positive_weight: float) -> list[float]:
    if method == "DC-SMIL":
        near_the_bound = [2 / positive_weight, 4 / positive_weight]
        return near_the_bound + [C for C in (0.1, 1, 10) if C * positive_weight > 4]
    return [0.1, 1, 10, 100] if method == "SVM-RBF" else [0.01, 0.1, 1, 10]


def _run(trial: Trial, bags: np.ndarray, labels: np.ndarray, fitting: Fitting) -> Outcome:
    scaler = BagScaler(fitting.components).fit(bags[trial.train])
    train = scaler.transform(bags[trial.train])
    test = scaler.transform(bags[trial.test])
    # This may be a worker process, whose warnings the caller never gets, so the outcome reports these two.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore", CollapseWarning)
        warnings.simplefilter("always", ConvergenceWarning)
        C = _choose_C(trial, train, labels[trial.train], fitting)
        started = time.process_time()
        model = _model(trial.method, C, weighted=fitting.by_auc).fit(train, labels[trial.train])
        seconds = time.process_time() - started
    others = [one for one in caught if not issubclass(one.category, ConvergenceWarning)]
    for one in others:
        warnings.warn_explicit(one.message, one.category, one.filename, one.lineno)
    return Outcome(
        scores=model.decision_function(test) / (model.decision_function(train).std() + 1e-9),
        witnesses=np.array([scores.argmax() for scores in model.instance_scores(test)]),
        C=float(C),
        collapsed=getattr(model, "collapsed_", False),
        cpu_seconds=seconds,
        converged=len(others) == len(caught),
    )


def _choose_C(trial: Trial, bags: list[np.ndarray], labels: np.ndarray, fitting: Fitting) -> float:
    """The C that does best on parts of the training bags, each held out in turn."""
    weighted = fitting.by_auc

    def merit(C: float, held_out: np.ndarray) -> float:
        training = ~held_out
        if trial.method == "DC-SMIL" and C * _positive_weight(labels[training], weighted) <= 1.001:
            return 0.0
        model = _model(trial.method, C, weighted).fit(list(compress(bags, training)), labels[training])
        scores = model.decision_function(list(compress(bags, held_out)))
        if fitting.by_auc:
            return roc_auc_score(labels[held_out], scores)
        return balanced_accuracy_score(labels[held_out], scores >= 0)

    parts = _validation_parts(trial.group[trial.train], labels, fitting.seed)
    grid = _grid(trial.method, _positive_weight(labels, weighted))
    return max(grid, key=lambda C: sum(merit(C, held_out) for held_out in parts))


def _validation_parts(group: np.ndarray, labels: np.ndarray, seed: int) -> list[np.ndarray]:
    """A mask for each part that can be held out, because it and the rest both have both classes."""
    part = balanced_split(group, labels, _PARTS, seed)
    masks = [part == one for one in range(_PARTS)]
    usable = [mask for mask in masks if len(set(labels[mask])) == len(set(labels[~mask])) == 2]
    return usable[:1] if np.bincount(labels).min() >= _PLENTY else usable
