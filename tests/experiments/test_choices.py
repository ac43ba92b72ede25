import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

from experiments import pipeline
from experiments.frozen_backbones.selection import Task

MAIN, OTHER = np.arange(400), np.arange(400, 800)


def task_of(blocks, labels):
    grams = {name: block @ block[MAIN].T for name, block in blocks.items()}
    return Task(grams, labels, MAIN % 4, [OTHER])


@pytest.fixture
def blocks_and_labels():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 2, 800)
    signals = {"noise": 0, "strong": 0.5, "weak": 0.3}
    blocks = {
        name: rng.normal(size=(800, 8)) + signal * (labels[:, None] - 0.5) for name, signal in signals.items()
    }
    return blocks, labels


def test_the_choice_keeps_what_adds_something_and_scores_as_scikit_learns_ridge(blocks_and_labels):
    blocks, labels = blocks_and_labels
    task, strong = task_of(blocks, labels), blocks["strong"]
    assert task.choose(MAIN) == ["strong", "weak"]
    ridge = Ridge((strong[MAIN] ** 2).sum(axis=1).mean(), fit_intercept=False)
    scores = ridge.fit(strong[MAIN], labels[MAIN] - labels[MAIN].mean()).predict(strong[OTHER])
    assert task.aucs(["strong"], MAIN)[1] == pytest.approx(roc_auc_score(labels[OTHER], scores))


def test_a_held_out_folds_labels_play_no_part_in_the_choice(blocks_and_labels):
    blocks, labels = blocks_and_labels
    rows, flipped = MAIN[MAIN % 4 != 0], labels.copy()
    flipped[MAIN[::4]] ^= 1
    assert task_of(blocks, flipped).aucs(["weak"], rows) == task_of(blocks, labels).aucs(["weak"], rows)


def test_a_table_of_seeds_compares_no_scores_of_two_seeds():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"image_name": MAIN, "patient_id": MAIN // 2, "fold": 0, "label": MAIN % 3 == 0})
    seeds = [rows.assign(target=rng.normal(rows["label"] * signal) + 9 * signal) for signal in (1, 2)]
    mean = np.mean([roc_auc_score(one["label"], one["target"]) for one in seeds])
    page = pipeline.table("", {"a": seeds, "b": [one[::-1] for one in seeds]}, {"b": "a"})
    assert page.count(f"| {mean:.3f} (") == 2 and "+0.00 (+0.00 to +0.00)" in page
