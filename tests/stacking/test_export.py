import pickle
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from dstack import (
    Blockwise,
    EarlyStopping,
    Incremental,
    StackingClassifier,
    StackingRegressor,
    Subsample,
)
from dstack.combine.auto import AutoClassifier
from dstack.combine.corrected import CorrectedRegressor
from dstack.combine.pool import PoolClassifier, PoolRegressor
from dstack.data.rows import take
from dstack.stacking.fitted.export_parts import NotExpressible, combiner_in_sklearn

X, CODES = make_classification(120, 5, n_informative=3, n_classes=3, random_state=0)
X = X.astype(np.float32).astype(float)
TARGETS = {
    "values": X[:, 0] + np.abs(X[:, 1]) + CODES,
    "two": np.where(CODES == 1, "yes", "no"),
    "three": np.array([5, 7, 20])[CODES],
}
BOOSTER = EarlyStopping(LGBMClassifier(n_estimators=9, min_child_samples=3, verbose=-1), 2)


def fit(target, final=None, models=None, X=X, **params):
    y = TARGETS[target] if isinstance(target, str) else target
    if y.dtype == float:
        kind, linear, tree = StackingRegressor, Ridge(), DecisionTreeRegressor(max_depth=3)
    else:
        kind, linear = StackingClassifier, LogisticRegression()
        tree = DecisionTreeClassifier(max_depth=3)
    models = models or [("linear", make_pipeline(StandardScaler(), linear)), ("tree", tree)]
    return kind(models, final, **{"cv": 2, "n_jobs": 1, "random_state": 0, **params}).fit(X, y)


def exported(stack, X=X):
    """Export, and check that the result is free of dstack and answers alike."""
    plain = stack.to_sklearn()
    assert b"dstack" not in pickle.dumps(plain)
    if not hasattr(stack, "classes_"):
        assert_allclose(plain.predict(X), stack.predict(X), atol=1e-7)
        return plain
    assert_array_equal(plain.classes_, stack.classes_)
    assert_array_equal(plain.predict(X), stack.predict(X))
    method = "predict_proba" if hasattr(stack, "predict_proba") else "decision_function"
    assert_allclose(getattr(plain, method)(X), getattr(stack, method)(X), atol=1e-7)
    return plain


def in_onnx(model, X):
    if version("skl2onnx") < "1.21" and not hasattr(linear_model, "PassiveAggressiveClassifier"):
        pytest.skip("this skl2onnx cannot be imported with scikit-learn 1.10")
    skl2onnx, onnxruntime = pytest.importorskip("skl2onnx"), pytest.importorskip("onnxruntime")
    options = {id(model): {"zipmap": False}} if hasattr(model, "classes_") else None
    rows = X.astype(np.float32)
    graph = skl2onnx.to_onnx(model, rows[:1], options=options)
    return onnxruntime.InferenceSession(graph.SerializeToString()).run(None, {"X": rows})


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("final", "params"),
    [
        (None, {}),
        (None, {"passthrough": True}),
        ("pool", {}),
        ("pool", {"refit": False}),
        ("greedy", {}),
    ],
)
@pytest.mark.slow
def test_it_predicts_the_same_in_scikit_learn_and_in_onnx(target, final, params):
    stack = fit(target, final, **params)
    *labels, numbers = in_onnx(exported(stack), X)
    if labels:
        assert_array_equal(labels[0], stack.predict(X))
    expected = stack.predict_proba(X) if labels else stack.predict(X)[:, None]
    assert_allclose(numbers, expected, atol=1e-4)


@pytest.mark.parametrize("target", TARGETS)
def test_whatever_auto_chooses_is_exported(target):
    exported(fit(target, "auto"))


def test_the_correction_and_the_mean_that_auto_may_choose_are_exported():
    Z = fit("values").oof_
    corrected = CorrectedRegressor(2).fit(Z, TARGETS["values"])
    assert_allclose(combiner_in_sklearn(corrected, [0, 1]).predict(Z), corrected.predict(Z))
    Z = fit("three").oof_
    auto = AutoClassifier(2, LogisticRegression()).fit(Z, CODES)
    auto.parts_.append(PoolClassifier(2).fit(Z, CODES))
    assert_allclose(combiner_in_sklearn(auto, [0, 1]).predict_proba(Z), auto.predict_proba(Z))


class Bent(PoolRegressor):
    def predict(self, Z):
        return np.abs(super().predict(Z))


def test_a_combiner_with_another_formula_is_never_exported_wrongly():
    with pytest.raises(NotExpressible, match="Bent"):
        combiner_in_sklearn(Bent(5).fit(X, TARGETS["values"]), range(5))


@pytest.mark.parametrize(("target", "final"), [("values", "pool"), ("three", "greedy")])
def test_a_model_with_no_weight_is_left_out(target, final):
    model = Ridge() if target == "values" else GaussianNB()
    stack = fit(target, final, [("first", model), ("twin", model)])
    assert len(exported(stack).estimators_) == 1


@pytest.mark.parametrize("refit", [True, False])
def test_wrappers_at_any_depth_give_way_to_their_models(refit):
    models = [
        ("stopped", make_pipeline(StandardScaler(), BOOSTER)),
        ("calibrated", CalibratedClassifierCV(Subsample(GaussianNB(), 20), cv=2)),
        ("blocks", Blockwise(GaussianNB())),
        ("passes", Incremental(GaussianNB())),
    ]
    exported(fit("two", "pool" if refit else RidgeClassifier(), models, refit=refit))


def test_a_scorer_that_was_given_labels_leaves_nothing_behind():
    search = GridSearchCV(GaussianNB(), {"var_smoothing": [1e-9]}, scoring="f1", cv=2)
    stack = fit(1 + (CODES == 1), models=[("search", search)])
    assert b"WithLabels" in pickle.dumps(stack)
    exported(stack)


@pytest.mark.filterwarnings("ignore:Number of classes in training fold")
@pytest.mark.parametrize("rest", [CODES // 2 * 2, 0 * CODES])
def test_fold_models_that_lack_a_class_are_averaged(rest):
    y = np.where(np.arange(len(X)) < 6, 1, rest)
    exported(fit(y, models=[("tree", DecisionTreeClassifier())], cv=KFold(3), refit=False))


def test_margins_labels_and_several_targets_are_exported():
    exported(fit("three", RidgeClassifier(), [("margin", RidgeClassifier())]))
    exported(fit("two", KNeighborsClassifier(), stack_method="predict"))
    exported(fit(np.column_stack([TARGETS["values"], CODES])))


@pytest.mark.filterwarnings("error::UserWarning")
def test_level_2_still_picks_passed_columns_by_name():
    frame = pd.DataFrame({"size": X[:, 0], "colour": np.where(X[:, 1] > 0, "red", "blue")})
    encode = make_column_transformer((OneHotEncoder(), ["colour"]), remainder=StandardScaler())
    model = make_pipeline(encode, LogisticRegression())
    stack = fit("two", model, [("m", model)], X=frame, passthrough=True)
    assert list(exported(stack, frame).feature_names_in_) == ["size", "colour"]


def test_the_export_shares_nothing_with_the_stack():
    stack = fit("values")
    before, plain = stack.predict(X), stack.to_sklearn()
    plain.final_estimator_.coef_ *= 0
    plain.estimators_[0][-1].coef_ *= 0
    assert_array_equal(stack.predict(X), before)


@pytest.mark.parametrize(
    ("arguments", "params", "message"),
    [
        (("two", None, [("m", RidgeClassifier())]), {"refit": False}, "'m'.*refit=True"),
        (("two", None, [("m", Blockwise(RidgeClassifier()))]), {}, "'m'.*only if they have prob"),
        (
            ("values", make_pipeline(FunctionTransformer(take), Ridge())),
            {},
            "final estimator: it holds take",
        ),
        (
            (np.eye(3, dtype=int)[CODES], KNeighborsClassifier(), [("m", KNeighborsClassifier())]),
            {},
            "multilabel",
        ),
    ],
)
def test_what_cannot_be_expressed_is_refused_by_name(arguments, params, message):
    with pytest.raises(ValueError, match=f"to_sklearn cannot express.*{message}"):
        fit(*arguments, **params).to_sklearn()


@pytest.mark.slow
def test_its_pickle_loads_where_dstack_cannot_be_imported():
    stack = fit("two", "pool", [("stopped", BOOSTER), ("bayes", GaussianNB())], refit=False)
    script = (
        "import pickle, sys; sys.modules['dstack'] = sys.modules['dask'] = None; "
        "model, X = pickle.load(sys.stdin.buffer); print(*model.predict(X))"
    )
    sent = pickle.dumps((stack.to_sklearn(), X))
    done = subprocess.run([sys.executable, "-c", script], input=sent, capture_output=True)
    assert done.stdout.decode().split() == list(stack.predict(X)), done.stderr.decode()
