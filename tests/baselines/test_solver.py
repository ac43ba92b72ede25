import clarabel
import numpy as np
import pytest
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

from ciffnet.baselines import solver
from ciffnet.baselines.solver import QuadraticProgram, linear_svm, minimise


def problem(seed, groups):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 2 + seed % 2 * 4, groups)
    a, b = rng.normal(size=(sizes.sum(), 6)) * 10.0 ** (seed % 3 - 1), rng.normal(size=sizes.sum())
    cost, linear = rng.uniform(0.1, 1, groups) * 10.0 ** (seed % 4 - 1), np.append(rng.normal(size=5), 0)
    return QuadraticProgram(np.array([1, 1, 2, 2, 1, 0.0]), linear, a, b, cost, sizes)


def objective(z, curvature, linear, a, b, cost, sizes):
    groups = np.split(a @ z + b, np.cumsum(sizes)[:-1])
    return curvature @ z**2 / 2 + linear @ z + cost @ [max(0, *values) for values in groups]


def clarabels_optimum(curvature, linear, a, b, cost, sizes):
    slacks, zeros = -sparse.identity(len(sizes), format="csr"), np.zeros(len(sizes))
    rows = sparse.bmat([[a, slacks[np.repeat(np.arange(len(sizes)), sizes)]], [None, slacks]], format="csc")
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    terms = sparse.diags(np.append(curvature, zeros)).tocsc(), np.append(linear, cost)
    cones = [clarabel.NonnegativeConeT(rows.shape[0])]
    return clarabel.DefaultSolver(*terms, rows, np.append(-b, zeros), cones, settings).solve()


@pytest.mark.parametrize("seed", range(10))
def test_the_solver_reaches_clarabels_optimum(seed):
    given = problem(seed, 60)
    expected = clarabels_optimum(*given).obj_val
    assert objective(minimise(given), *given) == pytest.approx(expected, rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_no_guess_changes_the_optimum(seed):
    given, rng = problem(seed, 4500), np.random.default_rng(seed)
    reference = clarabels_optimum(*given)
    for error in 0, 0.01, 0.1, 0.3, 1, 100:
        guess = reference.x[:6] + rng.normal(size=6) * error / given.a.std()
        assert objective(minimise(given, guess), *given) == pytest.approx(reference.obj_val, rel=1e-6)


def test_a_guess_that_leaves_the_intercept_unbounded_never_reaches_the_solver(monkeypatch):
    rng, solve, statuses = np.random.default_rng(0), solver._interior_point, []
    signs = np.where(rng.random(4500) < 0.15, 1.0, -1.0)
    x = rng.normal(size=(4500, 5)) + 0.3 * signs[:, None]

    def checked(given):
        statuses.append(str(clarabels_optimum(*given).status))
        return solve(given)

    monkeypatch.setattr(solver, "_interior_point", checked)
    w, b = linear_svm(x, signs, np.ones(4500), (np.ones(5), 4.0))
    assert set(statuses) == {"Solved"}
    expected = linear_svm(x, signs, np.ones(4500))
    assert np.append(w, b) == pytest.approx(np.append(*expected), abs=1e-3)


@pytest.mark.parametrize("groups", [60, 4500])
def test_a_solver_that_runs_out_of_steps_warns(groups, monkeypatch):
    monkeypatch.setattr(solver, "_MAX_STEPS", 3)
    with pytest.warns(ConvergenceWarning):
        minimise(problem(0, groups), np.zeros(6))
