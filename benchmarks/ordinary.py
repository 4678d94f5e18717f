"""Check every way into dstack on every ordinary table: is the model good, and its score true?

On new rows the model must be no worse than a constant, a linear model or a default booster, and
its own held-out score must be the score that it gets. Each comparison allows three standard errors.
A special kind of table goes to AutoStack with its own choice of models and a budget, and is
compared with the obvious model for that kind.
"""

from __future__ import annotations

import argparse
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from click.testing import CliRunner
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import compose, dummy, ensemble, linear_model, preprocessing
from sklearn.pipeline import make_pipeline

import dstack
from benchmarks.harness import print_header, print_row
from benchmarks.ordinary_tables import TABLES, Table, make
from dstack.cli.commands import main as command

STANDARD_ERRORS = 3
MODELS = ["lightgbm", "extra-trees", "linear"]


def features(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.drop(columns=["y", "weight"], errors="ignore")


def _as_numbers(X: pd.DataFrame) -> pd.DataFrame:
    dates = X.select_dtypes("datetime")
    return X.assign(**{name: (X[name] - pd.Timestamp(0)).dt.days for name in dates})


def _by_hand(table: Table) -> dict[str, Any]:
    """Return the models that a careful user would build from scikit-learn's parts."""
    X = _as_numbers(features(table.train)).drop(columns=table.identifiers)
    numbers = list(X.select_dtypes("number"))
    one_hots = preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    columns = compose.make_column_transformer(
        (preprocessing.StandardScaler(), numbers), (one_hots, [c for c in X if c not in numbers])
    )
    steps = preprocessing.FunctionTransformer(_as_numbers), columns
    if table.classify:
        models = dummy.DummyClassifier(), linear_model.LogisticRegression(), LGBMClassifier
        forest = ensemble.RandomForestClassifier(60, min_samples_leaf=2, random_state=0)
    else:
        models = dummy.DummyRegressor(), linear_model.Ridge(), LGBMRegressor
        forest = ensemble.RandomForestRegressor(60, max_features=0.4, random_state=0)
    built = *models[:2], models[2](verbose=-1, n_jobs=1), forest
    names = "constant", "linear", "booster", "forest"
    return {name: make_pipeline(*steps, model) for name, model in zip(names, built, strict=True)}


def by_stack(table: Table, **parameters: Any) -> Any:
    kind = dstack.StackingClassifier if table.classify else dstack.StackingRegressor
    models = [each for each in _by_hand(table).items() if each[0] != "constant"]
    stack = kind(models, "auto", cv=table.splitter(), n_jobs=1, random_state=0, **parameters)
    rows = table.train
    return stack.fit(features(rows), rows["y"], groups=table.groups, **_weights(rows))


def by_autostack(table: Table, rows: Any = None, **parameters: Any) -> Any:
    kind = dstack.AutoStackClassifier if table.classify else dstack.AutoStackRegressor
    rows = table.train if rows is None else rows
    usual = {"models": MODELS, "n_jobs": 1} if table.obvious is None else {}
    stack = kind(**usual | parameters)
    return stack.fit(features(rows), rows["y"], **_weights(rows))


def by_dask(table: Table) -> Any:
    import dask.dataframe as dd

    return by_autostack(table, dd.from_pandas(table.train, npartitions=4))


def by_command(table: Table) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder, "table.csv"), Path(folder, "model.dstack")
        table.train.to_csv(source, index=False)
        options = ["--target", "y", "--models", ",".join(MODELS), "--jobs", "1", "--out", str(out)]
        options += ["--weight", "weight"] * ("weight" in table.train)
        result = CliRunner().invoke(command, ["fit", str(source), *options], catch_exceptions=False)
        if result.exit_code:
            raise RuntimeError(result.output)
        return dstack.load(out)


WAYS: dict[str, Callable[[Table], Any]] = {
    "stack": by_stack,
    "shortcuts": lambda table: by_stack(table, shortcuts=True),
    "auto": by_autostack,
    "budget": lambda table: by_autostack(table, budget=8 if table.obvious is None else 15),
    "dask": by_dask,
    "command": by_command,
}


def ways_for(table: Table) -> list[str]:
    """Return the ways in that apply to a table."""
    return list(WAYS) if table.obvious is None else ["budget"]


def _weights(rows: Any, keyword: str = "sample_weight") -> dict[str, Any]:
    return {keyword: rows["weight"]} if "weight" in rows.columns else {}


def _losses(model: Any, table: Table) -> np.ndarray:
    """Return each new row's log loss or squared error."""
    X, y = features(table.new), table.new["y"].to_numpy()
    if not table.classify:
        return (model.predict(X) - y) ** 2
    return -np.log(np.maximum(model.predict_proba(X)[np.arange(len(y)), y], 1e-15))


class Outcome(NamedTuple):
    """What a model claims and what it gets, as mean losses, and what is wrong with either."""

    claimed: float
    real: float
    best_peer: float
    faults: list[str]

    def __str__(self) -> str:
        return f"{self.claimed:.3g} / {self.real:.3g} {', '.join(self.faults).upper()}".strip()


def judge(model: Any, table: Table) -> Outcome:
    """Compare a fitted stack with the simple models and with its own score, on the new rows."""
    weight = np.asarray(table.new.get("weight", np.ones(len(table.new))), dtype=float)
    weight, n = weight / weight.mean(), len(table.train)
    # Both a fit and its held-out score vary with the training rows, and the test with the new.
    noise = np.sqrt((1 + n / len(weight)) / (table.independent or n))

    def differs(values: np.ndarray) -> float:
        """Return the mean of the values in standard errors."""
        mean = np.mean(weight * values)
        return mean / max(np.std(weight * (values - mean)) * noise, 1e-12)

    losses, peers, faults = _losses(model, table), [], []
    simple = list(_by_hand(table).items())[:3]
    if table.obvious is not None:
        simple = [("obvious model", make_pipeline(table.obvious))]
    for name, peer in simple:
        given = _weights(table.train, f"{peer.steps[-1][0]}__sample_weight")
        theirs = _losses(peer.fit(features(table.train), table.train["y"], **given), table)
        peers.append(np.mean(weight * theirs))
        faults += [f"worse than the {name}"] * bool(differs(losses - theirs) > STANDARD_ERRORS)
    claimed = -model.cv_score_ if table.classify else model.cv_score_**2
    if abs(gap := differs(losses - claimed)) > STANDARD_ERRORS:
        faults.append(f"its score is too {'good' if gap > 0 else 'bad'}")
    return Outcome(claimed, float(np.mean(weight * losses)), min(peers), faults)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help="parts of the tables' names; by default all")
    parser.add_argument("--ways", nargs="+", choices=list(WAYS), default=list(WAYS))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    names = [name for name in TABLES if any(part in name for part in options.tables or [""])]
    print("Each cell has the claimed and the real loss: log loss, or mean squared error.")
    print_header("table", "best simple model", *options.ways)
    outcomes = []
    for name in names:
        table = make(name, options.seed)
        found = {w: judge(WAYS[w](table), table) for w in options.ways if w in ways_for(table)}
        if found:
            cells = (str(found.get(way, "")) for way in options.ways)
            print_row(name, f"{next(iter(found.values())).best_peer:.3g}", *cells)
        outcomes += found.values()
    failed = sum(bool(each.faults) for each in outcomes)
    print(f"\n{failed} of {len(outcomes)} cases have a fault; the target is 0.")


if __name__ == "__main__":
    main()
