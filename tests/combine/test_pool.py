import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import lsq_linear, minimize
from scipy.special import softmax

from dstack.combine.pool import PoolClassifier
from tests.combine.support import KINDS, columns, fitted, loss, output, predictions

problems = {"seed": st.integers(0, 10**6), "n_models": st.integers(1, 5), "weighted": st.booleans()}


@settings(max_examples=15, deadline=None, derandomize=True)
@given(n_classes=st.sampled_from([2, 3, 5]), **problems)
@pytest.mark.slow
def test_log_loss_is_as_low_as_a_general_solver_gets_it(n_classes, seed, n_models, weighted):
    blocks, y = predictions(n_classes, 150, n_models, seed)
    blocks.append(blocks[0][::-1].round())  # useless, with exact zeros: its bound may bind
    weight = np.random.default_rng(seed).exponential(size=len(y)) if weighted else None
    full = np.array([np.hstack([1 - b, b]) if n_classes == 2 else b for b in blocks])
    logs, m = np.log(np.maximum(full, 1e-4)), len(blocks)

    def formula(x):
        return softmax(np.tensordot(x[:m], logs, 1) + x[m:], axis=1)

    bounds = [(0, None)] * m + [(None, None)] * n_classes
    start = np.zeros(len(bounds))
    solver = minimize(lambda x: loss(formula(x), y, weight), start, bounds=bounds, tol=1e-13)
    pool = fitted("pool", blocks, y, n_classes, weight)
    assert loss(output(pool, blocks), y, weight) == pytest.approx(solver.fun, abs=1e-6)
    assert pool.weights_ == pytest.approx(solver.x[:m], abs=2e-3)
    assert output(pool, blocks) == pytest.approx(formula(np.r_[pool.weights_, pool.intercept_]))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(**problems)
def test_least_squares_equal_a_general_solver(seed, n_models, weighted):
    blocks, y = predictions(0, 100, n_models, seed)
    blocks.append(-blocks[0] + blocks[0][::-1])
    weight = np.random.default_rng(seed).exponential(size=len(y)) if weighted else np.ones(len(y))
    A = np.hstack([*blocks, np.ones((len(y), 1))]) * np.sqrt(weight)[:, None]
    lower = [0] * len(blocks) + [-np.inf]
    solver = lsq_linear(A, y * np.sqrt(weight), (lower, np.inf), method="bvls")
    pool = fitted("pool", blocks, y, 0, weight)
    assert np.r_[pool.weights_, pool.intercept_] == pytest.approx(solver.x, abs=1e-8)


@pytest.mark.parametrize(("scale", "offset"), [(1e-12, 0), (1e12, 0), (1, 1e9)])
def test_regression_weights_do_not_depend_on_the_unit(scale, offset):
    blocks, y = predictions(0)
    moved = fitted("pool", [b * scale + offset for b in blocks], y * scale + offset, 0)
    assert moved.weights_ == pytest.approx(fitted("pool", blocks, y, 0).weights_, abs=1e-6)


@pytest.mark.parametrize("n_classes", KINDS)
def test_a_contrary_model_gets_exactly_zero_and_leaves_the_base_rate(n_classes):
    blocks, y = predictions(n_classes, n_models=1)
    contrary = softmax(-np.log(blocks[0]), axis=1) if n_classes > 2 else 1 - blocks[0]
    pool = fitted("pool", [contrary], y, n_classes)
    assert pool.weights_.tolist() == [0]
    base_rate = np.bincount(y) / len(y) if n_classes else y.mean()
    assert output(pool, [contrary])[0] == pytest.approx(base_rate, abs=1e-4)


@pytest.mark.parametrize("n_classes", KINDS)
def test_a_constant_model_gets_no_weight(n_classes):
    blocks, y = predictions(n_classes)
    constant = columns(np.full((len(y), n_classes or 1), 1 / (n_classes or 3)))
    assert fitted("pool", [*blocks, constant], y, n_classes).weights_[-1] == 0


def test_a_prior_keeps_a_few_errors_from_making_the_pool_too_sure():
    def losses(seed):
        rng = np.random.default_rng(seed)
        y = rng.integers(10, size=4_400)
        signal = 7 * np.eye(10)[y] + 1.6 * rng.normal(size=(len(y), 10))
        Z = np.hstack([softmax(signal + rng.normal(size=signal.shape), axis=1) for _ in range(6)])
        pools = (PoolClassifier(6, prior).fit(Z[:400], y[:400]) for prior in (True, False))
        return [loss(pool.predict_proba(Z[400:]), y[400:]) for pool in pools]

    with_prior, without = np.mean([losses(seed) for seed in range(8)], axis=0)
    assert with_prior < 0.8 * without


def test_a_prior_counts_for_little_where_errors_are_common():
    blocks, y = predictions(4, 3_000)
    plain, careful = (PoolClassifier(4, prior).fit(np.hstack(blocks), y) for prior in (False, True))
    assert careful.weights_ == pytest.approx(plain.weights_, abs=1e-3)
