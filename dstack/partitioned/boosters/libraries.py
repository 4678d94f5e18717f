"""Fit a distributed booster, and the steps before it, through each library's own interface."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline

from dstack.engine.warnings import collecting, warn
from dstack.models.seeds import drawing_from
from dstack.models.threads import capped
from dstack.partitioned.bodies import Block, ByFold, Timed, Trainer
from dstack.partitioned.boosters.estimators import booster_of, is_lightgbm, local_class
from dstack.partitioned.callers_code import Steps
from dstack.partitioned.layout import FoldId
from dstack.partitioned.piecewise import STEP_SAMPLE_ROWS, Reading, leading_steps
from dstack.plan.fit import route_of

# LightGBM says the first of every fit, whether or not n_jobs was set. Dask says the second of our
# annotations, which are meant for the library's own tasks and not for the DataFrame's.
_NOT_THE_USERS = ("Parameter n_jobs will be ignored.", "Dask annotations")


def reading_of(estimator: Any) -> Reading:
    """Return the sample, if any, that the steps before a booster are fitted on."""
    if not leading_steps(estimator):
        return Reading()
    seed = booster_of(estimator).get_params().get("random_state")
    return Reading(STEP_SAMPLE_ROWS, seed=seed if isinstance(seed, int) else None)


def fit_leading_steps(trainer: Trainer, fold: FoldId, counts: Any, sample: Block) -> ByFold:
    """Return the pipeline with every step but the booster fitted on one split's sample."""
    pipeline = trainer.unfitted(fold)
    head, timed = copy.copy(pipeline), Timed(pipeline)
    head.steps = [*pipeline.steps[:-1], (pipeline.steps[-1][0], "passthrough")]
    X, y, _, keywords = trainer.arguments(fold, sample)
    seed = trainer.model.seed_for(trainer.model.name, fold)
    with trainer.timing(timed, fold), capped(head), drawing_from(seed, head):
        head.fit(X, y, **{name: keywords[name] for name in route_of(head, trainer.model.route)})
    pipeline.steps = [*head.steps[:-1], pipeline.steps[-1]]
    trainer.probe(timed, sample.X, Steps(leading_steps(pipeline)))
    return {fold: timed}


def booster_keywords(estimator: Any, route: dict[str, str]) -> dict[str, str]:
    """Map each keyword of the booster's own `fit` to the one that the whole model takes it by."""
    if not isinstance(estimator, Pipeline):
        return {keyword: keyword for keyword in route}
    last = estimator.steps[-1]
    own = route_of(Pipeline([last]), route)
    return {keyword.removeprefix(f"{last[0]}__"): keyword for keyword in own}


def fit_booster(
    booster: Any, data: dict[str, Any], counts: np.ndarray | None, callback: Callable[[], Any]
) -> Any:
    """Fit on the current client, and return the local model.

    `counts` are the rows of each class. `callback` is called on each worker after every round,
    and ends the fit by returning True.
    """
    fit = _fit_lightgbm if is_lightgbm(booster) else _fit_xgboost
    with collecting() as notices:
        local = fit(booster, data, counts, callback)
    for category, message in notices:
        if not message.startswith(_NOT_THE_USERS):
            warn(message, category)
    return local


def _fit_lightgbm(booster: Any, data: dict[str, Any], counts: Any, callback: Any) -> Any:
    class_weight = booster.class_weight
    if isinstance(class_weight, str) and counts is not None:
        # Each worker would balance the classes by its own rows, padding included.
        booster.set_params(class_weight=dict(enumerate(counts.sum() / (len(counts) * counts))))
    callbacks = [*(data.get("callbacks") or ()), _LightGBMCallback(callback)]
    local = booster.fit(**data | {"callbacks": callbacks}).to_local()
    return local.set_params(class_weight=class_weight, num_threads=None)


class _LightGBMCallback:
    def __init__(self, should_stop: Callable[[], bool]) -> None:
        self.should_stop = should_stop

    def __call__(self, env: Any) -> None:
        from lightgbm.callback import EarlyStopException

        if self.should_stop():
            raise EarlyStopException(env.iteration, [])


def _fit_xgboost(booster: Any, data: dict[str, Any], counts: Any, callback: Any) -> Any:
    from xgboost.callback import TrainingCallback

    class Callback(TrainingCallback):
        def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
            return callback()

    parameters = {k: v for k, v in booster.get_params().items() if k != "coll_cfg"}
    booster.set_params(callbacks=[*(booster.callbacks or ()), Callback()]).fit(**data)
    local = local_class(booster)(**parameters)  # type: ignore[misc]
    local.load_model(booster.get_booster().save_raw())
    return local
