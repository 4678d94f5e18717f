"""The outcome of a fit: the models that stayed in each stack, its level 2, and any errors."""

from __future__ import annotations

import pickle
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from dstack.engine import serialize
from dstack.engine.warnings import warn
from dstack.plan.build import Pair
from dstack.plan.fit import Model
from dstack.plan.folds import Training
from dstack.stacking.fit.level2 import Level2
from dstack.stacking.fit.policy import Policy, Retired
from dstack.stacking.fit.results import Fit, Results


@dataclass(frozen=True)
class Ensemble:
    """The models that have stayed in the stack of one `Training`, and their level 2."""

    training: Training
    models: list[Model]
    oof: dict[str, np.ndarray]
    """Each model's columns of the OOF matrix, by its name."""
    level2: Level2
    retired: dict[Model, Retired] = field(default_factory=dict)


@dataclass(frozen=True)
class FitOutcome:
    """The results of a run, and the ensembles that were made of them."""

    ensembles: list[Ensemble]
    """One for a fit; one for each outer fold of an evaluation."""
    results: Results
    pairs: list[Pair]
    """The fits that the stacks depend on."""
    errors: dict[str, BaseException]
    """Why each model that failed or ran late was dropped."""

    def records(self, models: Sequence[Model]) -> list[Fit]:
        """Return the fits, in the order of `models`: each one's folds, then its refit."""
        place = {model.name: i for i, model in enumerate(models)}
        fits = self.results.records(self.pairs)
        return sorted(fits, key=lambda fit: (place[fit.model], fit.fold is None, fit.fold))


def report(policy: Policy, results: Results) -> dict[str, BaseException]:
    """Pass on the models' warnings, and warn of dropped models; raise if none is left."""
    notices = [(m.name, n) for m, split in policy.needed for n in results.done[m, split].notices]
    for name, (category, message) in dict.fromkeys(notices):
        warn(f"{message} [base model {name!r}]", category)
    errors = {name: _storable(error) for name, error in policy.errors.items()}
    if not all(standing.models for standing in policy.standings.values()):
        causes = "".join(f"\n  {name}: {error!r}" for name, error in errors.items())
        if policy.late:
            raise TimeoutError(f"No base model was complete within time_limit:{causes}")
        message = f"Every base model failed, so there is nothing to stack:{causes}"
        raise ValueError(message) from next(iter(errors.values()))
    for name, error in errors.items():
        warn(f"The base model {name!r} is left out of the stack: {error!r}")
    return errors


def _storable(error: BaseException) -> BaseException:
    """Return the error in a form that can be pickled, and that keeps no fold's data alive."""
    traceback.clear_frames(error.__traceback__)
    try:
        serialize.unpack(serialize.pack(error))
    except pickle.PickleError:
        return RuntimeError("".join(traceback.format_exception(error)))
    return error
