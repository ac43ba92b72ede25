import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

from ciffnet import baselines
from ciffnet.baselines import DCSMIL, MILRL, MISVM, BagScaler, BagSVM, CollapseWarning
from tests.baselines.examples import assert_example_runs
from tests.making import python

ESTIMATORS = [DCSMIL(), MILRL(1), MISVM(1), BagSVM(), BagSVM(kernel="rbf")]
CENTRE = np.array([1.0, -1.0, 0.5])


def planted(kind, seed, count=80):
    """In every other bag, the first instance is inside a sphere that the rest surround, or past a plane."""
    rng, bags = np.random.default_rng(seed), []
    for n in range(count):
        x = rng.normal(size=(rng.integers(4, 9), 3))
        if kind == "sphere":
            x *= rng.uniform(2.5, 5, (len(x), 1)) / np.linalg.norm(x, axis=1, keepdims=True)
            x[0] *= 0.15 if n % 2 else 1
        else:
            x[:, 0] = -np.abs(x[:, 0]) - 1
            x[0, 0] *= -1 if n % 2 else 1
        bags.append(x + CENTRE)
    return bags, np.arange(count) % 2


@pytest.mark.parametrize("seed", range(6))
def test_dcsmils_objective_is_equation_2_and_never_rises(seed):
    rng, C, weight = np.random.default_rng(seed), 10.0 ** (seed % 3 - 1), 1 + seed % 2
    y = np.arange(60) % 2
    bags = [rng.normal(0.5 * label, size=(5, 4)) for label in y]
    model = DCSMIL(C, class_weight={0: 1, 1: weight}).fit(bags, y)
    square = model.radius_**2
    nearest = np.array([((bag - model.center_) ** 2).sum(axis=1).min() for bag in bags])
    errors = (
        np.maximum(square - nearest[y == 0], 0).sum() + weight * np.maximum(nearest[y == 1] - square, 0).sum()
    )
    assert model.objective_ == pytest.approx(square + C * errors)
    assert (np.diff(model.objective_history_) <= 1e-6 * model.objective_).all()
    np.testing.assert_allclose(model.decision_function(bags), square - nearest)


@pytest.mark.filterwarnings("ignore::ciffnet.baselines.CollapseWarning")
@pytest.mark.parametrize("seed", range(4))
def test_dcsmil_finds_a_sphere_that_no_hyperplane_separates(seed):
    train, test = planted("sphere", seed), planted("sphere", 100 + seed)
    model = DCSMIL(tune_threshold=True).fit(*train)
    assert np.linalg.norm(model.center_ - CENTRE) < 0.3 and model.score(*test) == 1
    assert [scores.argmax() for scores in model.instance_scores(test[0][1::2])] == [0] * 40
    assert MILRL(1).fit(*train).score(*test) < 0.7


@pytest.mark.parametrize("kind", [MILRL, MISVM])
@pytest.mark.parametrize("seed", range(4))
def test_milrl_ends_feasible_and_finds_a_planted_hyperplane(kind, seed):
    bags, y = planted("plane", seed)
    model = kind(1).fit(bags, y)
    assert [labels.max() for labels in model.instance_labels_] == list(2 * y - 1)
    margins = np.concatenate(model.instance_labels_) * (np.concatenate(bags) @ model.coef_ + model.intercept_)
    assert model.objective_ == pytest.approx(model.coef_ @ model.coef_ / 2 + np.maximum(1 - margins, 0).sum())
    assert model.coef_[0] / np.linalg.norm(model.coef_) > 0.95
    assert model.score(*planted("plane", 100 + seed)) >= 0.97


def test_a_collapse_on_noise_is_reported():
    bags = np.random.default_rng(0).normal(size=(100, 4, 2))
    with pytest.warns(CollapseWarning):
        assert MILRL().fit(bags, np.arange(100) < 10).collapsed_


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_bagsvm_is_an_svm_on_the_means(kernel):
    bags, y = planted("plane", 0, 61)
    options, means = (
        {"C": 2, "kernel": kernel, "class_weight": "balanced"},
        [bag.mean(axis=0) for bag in bags],
    )
    expected = SVC(tol=1e-8, **options).fit(means, y).decision_function(means)
    np.testing.assert_allclose(BagSVM(**options).fit(bags, y).decision_function(bags), expected, atol=1e-2)


@pytest.mark.parametrize("model", ESTIMATORS, ids=repr)
def test_in_a_pipeline_and_a_grid_search_with_any_two_labels(model):
    bags, y = planted("plane", 0, 40)
    labels, step = np.array(["benign", "melanoma"])[y], type(model).__name__.lower()
    search = GridSearchCV(
        make_pipeline(BagScaler(3), model), {f"{step}__C": [1, 10]}, cv=2, scoring="roc_auc"
    )
    assert (search.fit(bags, labels).predict(bags) == labels).mean() > 0.75
    with pytest.raises(NotFittedError):
        clone(model).predict(bags)


@pytest.mark.parametrize("model", ESTIMATORS, ids=repr)
@pytest.mark.parametrize(
    ("second", "y", "C", "message"),
    [
        (np.ones((0, 2)), [0, 1], 2, "Bag 1 is empty"),
        ([[1, 2], [3]], [0, 1], 2, "Bag 1 is ragged"),
        (np.ones((2, 3)), [0, 1], 2, "Bag 1 has 3 features"),
        ([1, 2], [0, 1], 2, "Bag 1 has shape"),
        ([[1, np.nan]], [0, 1], 2, "Bag 1 contains NaN"),
        ([[1, 2]], [1, 1], 2, "one class"),
        ([[1, 2]], [1], 2, "as many labels"),
        ([[1, 2]], [0, 1], np.inf, "finite number"),
    ],
)
def test_bad_input(model, second, y, C, message):
    with pytest.raises(ValueError, match=message):
        clone(model).set_params(C=C).fit([np.zeros((2, 2)), second], y)


def test_an_unbounded_c_is_refused():
    with pytest.raises(ValueError, match="unbounded.*40 positive bags it must exceed 0.025"):
        DCSMIL(0.025).fit(*planted("plane", 0))


@pytest.mark.parametrize("model", ESTIMATORS, ids=repr)
def test_fitting_draws_nothing_from_numpys_global_generator(model):
    before = np.random.get_state()
    make_pipeline(BagScaler(2), clone(model)).fit(*planted("plane", 0))
    np.testing.assert_equal(np.random.get_state(), before)


@pytest.mark.parametrize("name", sorted(set(baselines.__all__) - {"CollapseWarning"}))
def test_the_example_in_the_docstring_runs(name):
    assert_example_runs(getattr(baselines, name))


def test_the_estimators_and_the_api_import_no_tensorflow():
    script = "import sys, ciffnet.api; from ciffnet.baselines import *;"
    script += "print({'tensorflow', 'keras'} & set(sys.modules))"
    assert python("-c", script).stdout == "set()\n"
