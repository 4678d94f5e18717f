"""Write this release's model files, and their predictions: `python -m tests.stored.write`."""

import json
import warnings
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
from click.testing import CliRunner
from sklearn.model_selection import TimeSeriesSplit

import dstack
from dstack.cli.commands import main
from tests.stored.models import Broken, Centroids, Line

HERE = Path(__file__).parent
ROWS = np.arange(48)
X = pd.DataFrame({"a": np.sin(ROWS), "b": np.cos(ROWS * 0.7)})
AMOUNTS = X["a"] + X["b"] + X["a"] * X["b"] * 3
LABELS = np.select([AMOUNTS > 0.5, AMOUNTS > -0.6], ["high", "mid"], "low")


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
    quick = {"cv": 2, "n_jobs": 1, "random_state": 0}

    def classifier(final, y=LABELS, **more):
        return dstack.StackingClassifier(centroids, final, **quick | more).fit(X, y)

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
        }


def answers(model):
    """Return what a model gives for some rows, and says of itself."""
    found = {
        method: np.asarray(getattr(model, method)(X.iloc[20:24])).tolist()
        for method in ("predict", "predict_proba", "transform")
        if hasattr(model, method)
    }
    return found | {
        "leaderboard": model.leaderboard()["score"].tolist() if hasattr(model, "oof_") else [],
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
        # Their tracebacks name the folders of whoever writes the files.
        model.errors_ = {base: type(error)(*error.args) for base, error in model.errors_.items()}
        dstack.save(model, folder / f"{name}.dstack")
    expected = {name: answers(model) for name, model in fitted.items()}
    (folder / "answers.json").write_text(json.dumps(expected) + "\n")

    table, model = folder / "command.csv", folder / "command.dstack"
    X.round(2).assign(side=np.resize(["Left", "right", "left "], 48), y=LABELS).to_csv(
        table, index=False
    )
    options = ["--models", "linear", "--folds", "2", "--jobs", "1"]
    command("fit", table, "--target", "y", "--out", model, *options)
    command("predict", model, table, "--proba", "--out", folder / "command-answers.csv")


if __name__ == "__main__":
    write(HERE / dstack.__version__)
