"""AutoStack's own encoders and network, each beside the library's part that could replace it.

python -m benchmarks.own_parts [means] [text] [dates] [network] [--seeds N]

One part of a portfolio's pipeline is swapped, and all else stays. A figure is the library's over
ours, as the geometric mean of the seeds, so above 100% ours is better or quicker.
"""

from __future__ import annotations

import argparse
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import skrub
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.model_selection import KFold
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler, TargetEncoder

from benchmarks import tables
from benchmarks.harness import print_header, print_row
from benchmarks.portfolio import loss
from benchmarks.tasks import Task
from dstack.auto.configurations import BY_NAME
from dstack.auto.portfolio import Recipes
from dstack.auto.table import TypedTable, typed_table
from dstack.auto.text import TEXT_WIDTH, topic_names, with_topics
from dstack.engine import threads
from dstack.models.metadata import plain_route
from dstack.models.prepare import prepare_model
from dstack.models.threads import capped

MAX_TRAIN = 2_000


def _columns(*names: str) -> Callable[[pd.DataFrame], pd.DataFrame]:
    return lambda frame: frame[list(names)]


def _thrice(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.assign(group=np.arange(len(frame))).loc[frame.index.repeat(3)]


_ALL = tables.TUNING | tables.CONFIRMATION
TASKS = {
    **_ALL,
    "loans, each row thrice": replace(_ALL["loans"], prepare=_thrice),
    "reviews": Task("modeldata/training_data", "score", True, ("product",)),
    "artworks": Task("modeldata/tate_text", "year", False, (), _columns("title", "year")),
    "riders": Task("modeldata/Chicago", "ridership", False, (), _columns("date", "ridership")),
    "rates": Task(
        "modeldata/hotel_rates", "avg_price_per_room", False, (),
        _columns("arrival_date", "lead_time", "assigned_room_type", "avg_price_per_room"),
    ),
}  # fmt: skip


class LibraryMeans(TransformerMixin, BaseEstimator):
    """Add scikit-learn's target means of some columns."""

    def __init__(self, columns: tuple[int, ...], classify: bool) -> None:
        self.columns, self.classify = columns, classify

    def fit_transform(self, X: np.ndarray, y: np.ndarray) -> np.ndarray:
        kind = "auto" if self.classify else "continuous"
        self.encoder_ = TargetEncoder(target_type=kind, cv=KFold(10, shuffle=True, random_state=0))
        return np.hstack([X, self.encoder_.fit_transform(X[:, self.columns], y)])

    fit = fit_transform

    def transform(self, X: np.ndarray) -> np.ndarray:
        return np.hstack([X, self.encoder_.transform(X[:, self.columns])])


class LibraryColumns(TransformerMixin, BaseEstimator):
    """Stand in for the `TableEncoder`, with one of skrub's encoders for the named columns."""

    def __init__(self, rest: Any, names: list[str], encoder: Any) -> None:
        self.rest, self.names, self.encoder = rest, names, encoder

    def fit(self, X: pd.DataFrame, y: Any = None) -> LibraryColumns:
        self.encoders_ = {name: clone(self.encoder).fit(X[name]) for name in self.names}
        return self

    def transform(self, X: pd.DataFrame) -> np.ndarray:
        added = [each.transform(X[name]).to_numpy(float) for name, each in self.encoders_.items()]
        return np.hstack([self.rest.transform(X), *added])


def swap_means(model: Pipeline, table: TypedTable) -> Pipeline:
    return model.set_params(means=LibraryMeans(model["means"].columns, model["means"].classify))


def swap_text(model: Pipeline, table: TypedTable) -> Pipeline:
    names = [column.name for column in table.columns if column.type == "text"]
    topics = {topic for name in names for topic in topic_names(name)}
    rest = clone(model[0]).set_params(numbers=[n for n in model[0].numbers if n not in topics])
    encoder = skrub.StringEncoder(TEXT_WIDTH, random_state=0)
    return model.set_params(table=LibraryColumns(rest, names, encoder))


def swap_dates(model: Pipeline, table: TypedTable) -> Pipeline:
    encoder = skrub.DatetimeEncoder(add_weekday=True, add_day_of_year=True)
    rest = clone(model[0]).set_params(dates=())
    return model.set_params(table=LibraryColumns(rest, list(model[0].dates), encoder))


def swap_network(model: Pipeline, table: TypedTable) -> Pipeline:
    ours = model["model"]
    mlp = (MLPClassifier if ours.classify else MLPRegressor)(
        hidden_layer_sizes=ours.hidden, early_stopping=True, learning_rate_init=0.003, alpha=0.1
    )
    scaled = mlp if ours.classify else TransformedTargetRegressor(mlp, transformer=StandardScaler())
    return model.set_params(model=scaled)


class Part(NamedTuple):
    swap: Callable[[Pipeline, TypedTable], Pipeline]
    models: tuple[str, ...]
    tasks: tuple[str, ...]


_BOTH = ("lightgbm", "linear")
PARTS = {
    "means": Part(swap_means, _BOTH, ("churn", "hotels", "lending", "loans, each row thrice")),
    "text": Part(swap_text, _BOTH, ("reviews", "artworks")),
    "dates": Part(swap_dates, _BOTH, ("riders", "rates")),
    "network": Part(
        swap_network, ("network-small", "network-bins"), ("churn", "hpc", "diamonds", "deliveries")
    ),
}


def trial(part: Part, task: Task, seed: int) -> dict[str, np.ndarray]:
    """Return, for each model, the library's loss, time to fit and time for a row, over ours."""
    train, test = tables.split(task, seed, MAX_TRAIN)
    y = pd.concat([train, test])["target"]
    y = pd.factorize(y, sort=True)[0] if task.classify else y.to_numpy(float)
    y, y_test = np.split(y, [len(train)])
    given = {"groups": train.pop("group").to_numpy()} if "group" in train else {}
    plain = typed_table(train.drop(columns="target"), y, classify=task.classify)
    recipes, method = Recipes.of(plain, y, task.classify), "predict" + "_proba" * task.classify

    def measured(model: Pipeline, topics: bool) -> np.ndarray:
        model = prepare_model(model, "model", None, seed)
        keywords = {key: given[what] for key, what in plain_route("model", model, given).items()}
        with capped(model):
            began = time.process_time()
            table = with_topics(plain) if topics else plain
            respond = getattr(model.fit(table.X, y, **keywords), method)
            fitted = time.process_time()
            for i in range(20):
                respond(table.schema.conform(plain.X[i : i + 1]))
            seconds = fitted - began, time.process_time() - fitted
            return np.array([loss(y_test, respond(table.schema.conform(test))), *seconds])

    found = {}
    for name in part.models:
        ours = recipes.build(BY_NAME[name])
        theirs = measured(part.swap(clone(ours), plain), topics=part.swap is not swap_text)
        found[name] = theirs / measured(ours, topics=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    print_header("part", "table", "model", "loss", "CPU to fit", "CPU for one row")
    for name in options.parts:
        for task in PARTS[name].tasks:
            with warnings.catch_warnings(action="ignore"), threads.limit(1, blas=True):
                trials = [trial(PARTS[name], TASKS[task], seed) for seed in range(options.seeds)]
            for model in PARTS[name].models:
                ratios = map(geometric_mean, np.transpose([each[model] for each in trials]))
                print_row(name, task, model, *(f"{ratio:.1%}" for ratio in ratios))


if __name__ == "__main__":
    main()
