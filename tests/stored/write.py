"""Write this release's model files, pickles and answers: `python -m tests.stored.write`."""

import json
import pickle
import warnings
from pathlib import Path
from unittest import mock

import dask.dataframe as dd
import numpy as np
import pandas as pd
from click.testing import CliRunner
from sklearn.compose import make_column_transformer
from sklearn.metrics import make_scorer
from sklearn.model_selection import GridSearchCV, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import dstack
from dstack.auto.aggregates import Aggregates
from dstack.auto.features import Arithmetic, TargetMeans
from dstack.auto.forest import Forest
from dstack.auto.kernel import Kernel
from dstack.auto.learner import Detrended, LogTarget, StandardTarget
from dstack.auto.network import Network
from dstack.auto.portfolio import whole_codes
from dstack.auto.screen import Screen, first_columns
from dstack.cli.commands import main
from dstack.combine.for_metrics import (
    CorrectedMedianRegressor,
    LogRegressor,
    MedianRegressor,
    TunedRegressor,
)
from dstack.combine.pool import PoolRegressor
from dstack.scoring.metric import Metric
from tests.stored.models import Broken, Centroids, Line, Unweighted, share_high

HERE = Path(__file__).parent
ROWS = np.arange(48)
X = pd.DataFrame({"a": np.sin(ROWS), "b": np.cos(ROWS * 0.7)})
AMOUNTS = X["a"] + X["b"] + X["a"] * X["b"] * 3
LABELS = np.select([AMOUNTS > 0.5, AMOUNTS > -0.6], ["high", "mid"], "low")
TABLE = X.assign(
    day=pd.date_range("2020-01-01", periods=48, tz="Europe/Oslo"),
    note=np.resize(["So good", "so bad", "Bad"], 48),
    side=np.resize(["left", "right"], 48),
    size=[f"{i % 7},5 kg" for i in ROWS],
    chance=X["a"].abs(),
)
WITHOUT_ROWS = ("classifier-factors", "regressor-table")
"""These are saved as `dstack.save` does by default, and as plain pickles too."""


def models():
    """Return fitted models which, between them, hold every class that a pickle can."""
    centroids = [("sharp", Centroids(3.0)), ("soft", Centroids(0.5))]
    lines = [("a", Line(0)), ("b", Line(1))]
    wrapped = [
        ("stopped", dstack.EarlyStopping(Line(0))),
        ("incremental", dstack.Incremental(Line(1))),
        ("blockwise", dstack.Blockwise(Line(0))),
        ("sampled", dstack.Subsample(Line(1), 10)),
    ]
    search = GridSearchCV(Centroids(), {"sharpness": [1, 2]}, scoring=make_scorer(share_high), cv=2)
    quick = {"cv": 2, "n_jobs": 1, "random_state": 0}

    def classifier(final, y=LABELS, base=centroids, **more):
        return dstack.StackingClassifier(base, final, **quick | more).fit(X, y)

    def regressor(final, base=lines, X=X, y=AMOUNTS, **more):
        return dstack.StackingRegressor(base, final, **quick | more).fit(X, y)

    lazy = dd.from_pandas(X.assign(y=AMOUNTS), npartitions=2)
    late = np.where(ROWS < 16, "low", LABELS)
    with warnings.catch_warnings(action="ignore"):
        return {
            "classifier-pool": classifier("pool", refit=False),
            "classifier-greedy": classifier("greedy", late, cv=TimeSeriesSplit(2), refit=False),
            "classifier-auto": classifier("auto"),
            "classifier-passthrough": classifier(Centroids(), passthrough=True),
            "regressor-pool": regressor("pool", wrapped),
            "regressor-greedy": regressor("greedy", [*lines, ("x", Broken())], on_error="drop"),
            "regressor-auto": regressor("auto"),
            "regressor-slim": regressor("pool").slim(),
            "regressor-dask": regressor("pool", wrapped, lazy[["a", "b"]], lazy["y"]),
            "regressor-portfolio": regressor("pool", portfolio_parts(), y=AMOUNTS + 5),
            "regressor-metrics": regressor("pool", combiners_for_metrics(), y=AMOUNTS + 5),
            "classifier-search": classifier("pool", base=[("search", search)]),
            "regressor-blend": dstack.BlendRegressor("pool", cv=2).fit(X, AMOUNTS),
            "classifier-blend": dstack.BlendClassifier("pool", cv=2).fit(
                TABLE[["chance"]], AMOUNTS > 0
            ),
            "classifier-factors": classifier("pool", scoring="f1_macro"),
            "regressor-layers": with_second_layer(),
            "regressor-table": of_a_raw_table(),
        }


def portfolio_parts():
    """Return small copies of the portfolio's own transformers and models."""
    matrix = FunctionTransformer(np.asarray)
    codes = FunctionTransformer(whole_codes, kw_args={"n_codes": 0})
    first = FunctionTransformer(first_columns, kw_args={"n": 1})
    return [
        ("screened", make_pipeline(matrix, Screen(0, False), first, StandardTarget(Line()))),
        ("trend", make_pipeline(matrix, Aggregates(0, 1), Detrended(Line(), 1))),
        ("forest", make_pipeline(matrix, Arithmetic(0, 2), Forest(False, 2))),
        ("kernel", make_pipeline(matrix, TargetMeans(0, (), False, 1), Kernel(False, 8))),
        ("network", make_pipeline(matrix, LogTarget(Network(False, (4,), 3)))),
        ("codes", make_pipeline(matrix, codes, Line())),
    ]


def combiners_for_metrics():
    """Return the candidates that "auto" may choose by a metric. As base models, all are kept."""
    combiners = {
        "median": MedianRegressor(2),
        "corrected": CorrectedMedianRegressor(2),
        "log": LogRegressor(2, PoolRegressor(2)),
        "tuned": TunedRegressor(2, Metric.of("neg_max_error", None)),
    }
    matrix = FunctionTransformer(np.asarray)
    return [(name, make_pipeline(matrix, each)) for name, each in combiners.items()]


def with_second_layer():
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 2)), columns=X.columns)
    options = {"cv": 2, "scheduler": "threads", "n_jobs": 1}
    with mock.patch("dstack.auto.second_layer.LEAST_ROWS", 100):
        stack = dstack.AutoStackRegressor(1e4, models=["linear"], **options)
        return stack.fit(rows, rows["a"] * (1 + rows["b"]))


def of_a_raw_table():
    """Return an AutoStack with each type of column, and each way to give it your own model."""
    own = make_pipeline(make_column_transformer(("passthrough", ["a"])), Line())
    stack = dstack.AutoStackRegressor(
        estimators=[("own", own), ("written", dstack.AsWritten(own)), ("drawn", Unweighted())],
        models=["linear", "words"],
        types={"note": "text"},
        cv=2,
        n_jobs=1,
    )
    return stack.fit(TABLE, AMOUNTS, sample_weight=1 + ROWS % 2)


def answers(model):
    """Return what a model gives for some rows, and says of itself."""
    rows = TABLE[list(getattr(model, "feature_names_in_", X))].iloc[20:24]
    found = {
        method: np.asarray(getattr(model, method)(rows)).tolist()
        for method in ("predict", "predict_proba", "transform")
        if hasattr(model, method)
    }
    scored = hasattr(model, "cv_score_")
    ranked = scored or hasattr(model, "oof_")
    return found | {
        "leaderboard": model.leaderboard()["score"].tolist() if ranked else [],
        "cv_score": [model.cv_score_] if scored else [],
        "feature_names": model.get_feature_names_out().tolist(),
    }


def command(*arguments):
    result = CliRunner().invoke(main, [str(a) for a in arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def write(folder):
    folder.mkdir(exist_ok=True)
    fitted = models()
    for name, model in fitted.items():
        assert set(model.errors_) <= {"x"}, model.errors_
        # Their tracebacks name the folders of whoever writes the files.
        model.errors_ = {base: type(error)(*error.args) for base, error in model.errors_.items()}
        dstack.save(model, folder / f"{name}.dstack", keep_rows=name not in WITHOUT_ROWS)
        if name in WITHOUT_ROWS:
            (folder / f"{name}.pkl").write_bytes(pickle.dumps(model))
    expected = {name: answers(model) for name, model in fitted.items()}
    (folder / "answers.json").write_text(json.dumps(expected) + "\n")

    table, model = folder / "command.csv", folder / "command.dstack"
    rows = X.round(2).assign(side=np.resize(["Left", "right", "left "], 48), y=LABELS)
    rows = pd.concat([rows, rows], ignore_index=True)
    remarks = [f"a a a a a aaaa {i:b}".replace("0", "x").replace("1", "y") for i in rows.index]
    rows.assign(remark=remarks).to_csv(table, index=False)
    options = ["--models", "linear", "--folds", "2", "--jobs", "1"]
    command("fit", table, "--target", "y", "--out", model, *options)
    command("predict", model, table, "--proba", "--out", folder / "command-answers.csv")


if __name__ == "__main__":
    write(HERE / dstack.__version__)
