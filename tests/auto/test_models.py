"""The portfolio's own models and encoders."""

import inspect

import numpy as np
import pytest
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.metrics import log_loss, r2_score
from sklearn.utils import get_tags

from dstack.auto import encoders, features
from dstack.auto.configurations import DEFAULT, NAMES, PORTFOLIO
from dstack.auto.forest import Forest
from dstack.auto.kernel import Kernel
from dstack.auto.network import Network, _Parameters
from dstack.auto.portfolio import Recipes
from dstack.auto.table import typed_table
from dstack.auto.text import with_topics
from dstack.models.parts import parts
from tests.auto.support import numbers, raw_table

LEARNERS = [(Forest, {"n_estimators": 20}), (Kernel, {}), (Network, {"hidden": (32,)})]


def test_the_released_names_are_kept_and_none_is_repeated():
    released = "lightgbm lightgbm-extra lightgbm-shallow extra-trees forest linear kernel"
    assert {*released.split(), *DEFAULT} <= set(NAMES)
    assert len({each.name for each in PORTFOLIO}) == len(PORTFOLIO)
    assert "lightgbm-distributed" in set(NAMES) - {each.name for each in PORTFOLIO}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("classify", "scoring"), [(True, None), (False, None), (False, "mae"), (False, "rmsle")]
)
def test_every_configuration_fits_a_raw_table(classify, scoring):
    X, y = raw_table(80)
    y = np.digitize(y, np.quantile(y, [0.3, 0.6])) if classify else np.exp(y)
    table = with_topics(typed_table(X, y, classify=classify))
    recipes = Recipes.of(table, y, classify, scoring)
    for configuration in PORTFOLIO:
        model = recipes.build(configuration)
        for _, part, parameters in list(parts(model)):
            short = {"n_estimators": 2, "iterations": 2, "max_iter": 2, "epochs": 1, "n_splits": 1}
            names = {name for name in short if parameters.get(name)}
            if names and not hasattr(part, "solver"):
                part.set_params(**{name: short[name] for name in names})
        output = model.fit(table.X, y).predict(table.X)
        assert np.isfinite(output).all(), configuration.name


@pytest.mark.parametrize(("kind", "settings"), LEARNERS)
def test_a_learner_finds_a_curve_in_any_unit(kind, settings):
    (X, y), (X_test, y_test) = numbers(400), numbers(seed=1)
    model = kind(False, random_state=0, **settings).fit(X.to_numpy(), 1e-9 * y)
    assert r2_score(1e-9 * y_test, model.predict(X_test.to_numpy())) > 0.8


@pytest.mark.parametrize(("kind", "settings"), LEARNERS)
def test_a_learner_ignores_rows_without_weight(kind, settings):
    (X, y), (X_test, y_test) = numbers(600), numbers(seed=1)
    labels, weight = np.digitize(y, [0, 1.5]), np.arange(600) % 2
    labels = np.where(weight, labels, 2 - labels)
    model = kind(True, random_state=0, **settings).fit(X.to_numpy(), labels, weight)
    assert log_loss(np.digitize(y_test, [0, 1.5]), model.predict_proba(X_test.to_numpy())) < 0.7


def test_a_fully_grown_forest_repeats_its_training_rows_as_scikit_learns_does():
    X, y = numbers()
    ours = Forest(False, 5, random_state=0).fit(X.to_numpy(), y).predict(X.to_numpy())
    np.testing.assert_allclose(ours, ExtraTreesRegressor(5).fit(X, y).predict(X), atol=1e-5)


def test_the_networks_gradient_is_that_of_its_loss():
    rng, widths = np.random.default_rng(0), [3, 4, 4, 2]
    X, targets = (
        rng.normal(size=(9, 3)).astype("f4"),
        np.eye(2, dtype="f4")[rng.integers(2, size=9)],
    )
    network, now, gradient = Network(True), _Parameters(widths), _Parameters(widths)
    now.flat[:] = rng.normal(0, 0.3, len(now.flat))
    network._backpropagate(now, gradient, X, targets, np.ones(9, "f4"), [])

    def loss(step):
        moved = _Parameters(widths)
        moved.flat[:] = now.flat + step
        network.layers_ = moved.export()
        return -np.log((network._output(X) * targets).sum(axis=1)).mean()

    slopes = [(loss(step) - loss(-step)) / 0.002 for step in 0.001 * np.eye(len(now.flat))]
    np.testing.assert_allclose(gradient.flat, slopes, atol=1e-3)


def test_a_rows_target_means_do_not_depend_on_its_own_target():
    rng = np.random.default_rng(0)
    X, y = rng.integers(30, size=(200, 2)).astype(float), rng.normal(size=200)
    other = y.copy()
    other[0] += 200
    step = features.TargetMeans(2, (0, 1), False, crosses=1, random_state=0)
    np.testing.assert_allclose(step.fit_transform(X, y)[0], step.fit_transform(X, other)[0])


@pytest.mark.parametrize(
    "step",
    [
        features.TargetMeans(1, (0,), False, random_state=0),
        features.Arithmetic(1, 4, random_state=0),
        encoders.DenseEncoder(1, 4),
    ],
)
def test_a_step_declares_the_target_if_and_only_if_it_learns_from_it(step):
    """Out-of-bag predictions are taken only after steps that do not."""
    rng = np.random.default_rng(0)
    X = np.c_[rng.integers(5, size=50), rng.normal(size=(50, 2))]
    one, other = (step.fit(X, rng.normal(size=50)).transform(X) for _ in range(2))
    assert get_tags(step).target_tags.required == (not np.array_equal(one, other))
    classes = [c for m in (features, encoders) for _, c in inspect.getmembers(m, inspect.isclass)]
    ours = {c.__name__ for c in classes if c.__module__.startswith("dstack.auto")}
    assert ours == {"TargetMeans", "Arithmetic", "DenseEncoder", "TableEncoder"}
