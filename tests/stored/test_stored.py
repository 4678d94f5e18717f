"""The promise that a file written by any release opens in every later one."""

import importlib
import io
import json
import pickle
import warnings
import zipfile
from importlib.metadata import version

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import dstack
from dstack.storage import read_manifest
from tests.stored.write import AMOUNTS, HERE, LABELS, X, answers, command, write

# Add to this list; never take from it. A class that moves must stay importable by its old name.
NAMES_IN_PICKLES = {
    "dstack.auto.aggregates.Aggregates",
    "dstack.auto.as_written.AsWritten",
    "dstack.auto.as_written.LowerCase",
    "dstack.auto.as_written.WithoutTopics",
    "dstack.auto.encoders.DenseEncoder",
    "dstack.auto.encoders.TableEncoder",
    "dstack.auto.estimators.AutoStackClassifier",
    "dstack.auto.estimators.AutoStackRegressor",
    "dstack.auto.features.Arithmetic",
    "dstack.auto.features.TargetMeans",
    "dstack.auto.forest.Forest",
    "dstack.auto.kernel.Kernel",
    "dstack.auto.learner.Detrended",
    "dstack.auto.learner.LogTarget",
    "dstack.auto.learner.StandardTarget",
    "dstack.auto.network.Network",
    "dstack.auto.own_models.Resampled",
    "dstack.auto.portfolio.whole_codes",
    "dstack.auto.screen.Screen",
    "dstack.auto.screen.first_columns",
    "dstack.auto.seasons.Seasons",
    "dstack.auto.second_layer.SecondLayer",
    "dstack.auto.text.TextSchema",
    "dstack.auto.text.Vocabulary",
    "dstack.auto.words.TermCounts",
    "dstack.auto.words.TermWeights",
    "dstack.combine.auto.AutoClassifier",
    "dstack.combine.auto.AutoRegressor",
    "dstack.combine.corrected.CorrectedRegressor",
    "dstack.combine.for_metrics.CorrectedMedianRegressor",
    "dstack.combine.for_metrics.LogRegressor",
    "dstack.combine.for_metrics.MedianRegressor",
    "dstack.combine.for_metrics.TunedRegressor",
    "dstack.combine.greedy.GreedyClassifier",
    "dstack.combine.greedy.GreedyRegressor",
    "dstack.combine.pool.PoolClassifier",
    "dstack.combine.pool.PoolRegressor",
    "dstack.data.columns.Column",
    "dstack.data.schema.Schema",
    "dstack.models.average.FoldAverage",
    "dstack.models.callables.WithLabels",
    "dstack.plan.fit.OnlyClass",
    "dstack.scoring.decision_rule.DecisionRule",
    "dstack.scoring.intervals.Intervals",
    "dstack.scoring.metric.Metric",
    "dstack.stacking.average.FoldAverage",
    "dstack.stacking.blend.BlendClassifier",
    "dstack.stacking.blend.BlendRegressor",
    "dstack.stacking.classifier.StackingClassifier",
    "dstack.stacking.fit.level2.Level2",
    "dstack.stacking.fit.results.Fit",
    "dstack.stacking.fitted.held_out.HeldOut",
    "dstack.stacking.fitted.predictor.Predictor",
    "dstack.stacking.fitted.stack.FitLog",
    "dstack.stacking.fitted.stack.FittedStack",
    "dstack.stacking.given_predictions.GivenModel",
    "dstack.stacking.record.Fit",
    "dstack.stacking.regressor.StackingRegressor",
    "dstack.wrappers.blockwise.Blockwise",
    "dstack.wrappers.early_stopping.EarlyStopping",
    "dstack.wrappers.incremental.Incremental",
    "dstack.wrappers.subsample.Subsample",
}
MOVED = {"dstack.stacking.average.FoldAverage", "dstack.stacking.record.Fit"}
# A stack's `errors_` can hold these.
ERRORS_IN_PICKLES = {"dstack.engine.parcel.Unportable", "dstack.engine.process.ProcessLost"}

FILES = sorted(HERE.glob("*/*.dstack"))
HOLD_SCIKIT_LEARNS_MODELS = {"classifier-auto", "classifier-search", "command"} | {
    f"regressor-{kind}" for kind in ("auto", "layers", "metrics", "portfolio", "table")
}


def short_name(path):
    return f"{path.parent.name}/{path.stem}"


def names_in(path):
    names = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    with zipfile.ZipFile(path) as archive:
        Recorder(io.BytesIO(archive.read("model.pkl"))).load()
    return {name for name in names if name.startswith("dstack.")}


def skip_unless_its_libraries_read(path):
    libraries = read_manifest(path)["libraries"]
    if int(np.__version__.split(".")[0]) < int(libraries["numpy"].split(".")[0]):
        pytest.skip("NumPy does not read the pickles of a later major version")
    others = [
        name
        for name in libraries.keys() & {"scikit-learn", "scipy"}
        if libraries[name].split(".")[:2] != version(name).split(".")[:2]
    ]
    if others and path.stem in HOLD_SCIKIT_LEARNS_MODELS:
        pytest.skip(f"{others[0]} does not promise to read another version's models")


@pytest.mark.slow
def test_pickles_name_only_the_pinned_classes(tmp_path):
    write(tmp_path)
    names = set().union(*map(names_in, tmp_path.glob("*.dstack")))
    assert names == NAMES_IN_PICKLES - MOVED


@pytest.mark.parametrize("name", sorted(NAMES_IN_PICKLES | ERRORS_IN_PICKLES))
def test_every_pinned_name_can_be_imported(name):
    module, _, kind = name.rpartition(".")
    assert callable(getattr(importlib.import_module(module), kind))


def test_this_release_has_stored_its_files():
    assert dstack.__version__ in {path.parent.name for path in FILES}


@pytest.mark.parametrize("path", FILES, ids=short_name)
def test_a_stored_file_opens_and_predicts_as_it_did(path):
    has_leaderboard = "slim" not in path.stem or path.parent.name not in ("0.1.0", "0.2.0")
    assert ("Leaderboard" in command("show", path)) == has_leaderboard
    skip_unless_its_libraries_read(path)
    if path.stem == "command":
        found = command("predict", path, path.with_suffix(".csv"), "--proba")
        expected = pd.read_csv(path.with_name("command-answers.csv"))
        pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(found)), expected)
        return
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        model = dstack.load(path)
    check_answers(model, path)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("path", sorted(HERE.glob("*/*.pkl")), ids=short_name)
def test_so_does_a_stored_pickle(path):
    skip_unless_its_libraries_read(path.with_suffix(".dstack"))
    check_answers(pickle.loads(path.read_bytes()), path)


def check_answers(model, path):
    found = answers(model)
    stored = json.loads(path.with_name("answers.json").read_text())[path.stem]
    for what, expected in stored.items():
        assert np.ravel(found[what]).tolist() == pytest.approx(np.ravel(expected).tolist()), what
    assert repr(model).startswith(type(model).__name__)
    assert set(model.named_estimators_) >= {name for name, _ in clone(model).estimators}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "path",
    [p for p in FILES if p.parent.name == "0.1.0" and p.stem not in HOLD_SCIKIT_LEARNS_MODELS],
    ids=lambda p: p.stem,
)
def test_a_stack_of_the_first_release_has_the_later_methods_or_says_why_not(path):
    skip_unless_its_libraries_read(path)
    stack = dstack.load(path)
    y = LABELS if hasattr(stack, "classes_") else AMOUNTS
    np.testing.assert_array_equal(stack.slim().predict(X), stack.predict(X))
    assert "stack" in stack.leaderboard(X=X, y=y).index
    assert stack.predictions(X).notna().all(axis=None)
    if stack.passthrough:
        with pytest.raises(AttributeError, match=r"fitted by dstack 0\.1\.0"):
            _ = stack.contributions_
        with pytest.raises(ValueError, match="need the training rows"):
            stack.predictions()
        return
    assert sum(stack.contributions_.values()) == pytest.approx(1)
    assert stack.predictions().iloc[-1].notna().all()
    if y is AMOUNTS:
        low, high = stack.predict_interval(X, 0.8).T
        assert np.mean((low <= y) & (y <= high)) > 0.7


def test_a_stored_model_whose_parts_differ_in_precision_has_probabilities_that_sum_to_one():
    skip_unless_its_libraries_read(path := HERE / "0.2.0" / "command.dstack")
    model = dstack.load(path)
    proba = model.predict_proba(pd.read_csv(HERE / "0.2.0" / "command.csv"))
    np.testing.assert_allclose(proba.sum(axis=1), 1, rtol=1e-12)
