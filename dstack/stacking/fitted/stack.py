"""A fitted stack, as one value: what predicting needs, and apart from it what was held out.

What the held-out rows show, such as the leaderboard and the intervals, is small. It is kept among
the `findings`, so that a stack still has it once the rows are dropped.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from dstack.data.labels import decode_labels
from dstack.data.partitions import is_lazy
from dstack.engine.warnings import collecting
from dstack.scoring.decision_rule import DecisionRule
from dstack.scoring.intervals import Intervals
from dstack.scoring.leaderboard import checked_target, new_rows_table
from dstack.scoring.metric import Metric, scorer_name
from dstack.scoring.predictions import for_stack, score_method
from dstack.scoring.scorer import Scorer
from dstack.stacking.fit.input_checks import check_lengths, check_weights
from dstack.stacking.fit.results import Fit
from dstack.stacking.fitted.held_out import HeldOut
from dstack.stacking.fitted.predictor import STACK, STACK_CODES, Blocks, Predictor
from dstack.stacking.parameters import is_stack

_CONTRIBUTION_ROWS = 2_000

T = TypeVar("T")


class Unavailable(ValueError, AttributeError):
    """Says why a stack cannot give something. A fitted attribute that raises it is absent."""


@dataclass(frozen=True, eq=False, repr=False)
class FitLog:
    """How the fit went."""

    fits: list[Fit] = field(default_factory=list)
    errors: dict[str, BaseException] = field(default_factory=dict)
    shortcuts: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """What AutoStack has decided about the table."""
    rows_learnt: dict[str, int] = field(default_factory=dict)
    """For each of AutoStack's models, the most rows that one of its fits learnt from."""


_FINDINGS: list[str] = []


def _finding(method: Callable[[FittedStack], T]) -> Callable[[FittedStack], T]:
    """Cache a method's result, which then outlives the rows. A cached text is an error message."""
    name = method.__name__
    _FINDINGS.append(name)

    @functools.wraps(method)
    def kept(stack: FittedStack) -> T:
        if name not in stack.findings:
            stack.findings[name] = method(stack)
        if isinstance(found := stack.findings[name], str):
            raise Unavailable(found)
        return found

    return kept


@dataclass(frozen=True, eq=False, repr=False)
class FittedStack:
    """Everything that a fit produces. The estimators delegate their methods to it."""

    predictor: Predictor
    held_out: HeldOut | None
    log: FitLog
    findings: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<FittedStack of {', '.join(self.predictor.names)}>"

    @property
    def rule(self) -> DecisionRule:
        """How the stack's scores become a class."""
        return self.predictor.level2.rule

    @property
    def has_folds(self) -> bool:
        """Whether the stack has predictions of rows that folds held out."""
        return self.held_out is not None and bool(self.held_out.tests)

    @property
    def oof(self) -> np.ndarray:
        """The out-of-fold predictions, in the order of the user's X."""
        held = self.rows("oof_")
        return held.oof[held.order]

    @property
    def oof_indices(self) -> np.ndarray | None:
        """Where the rows of `oof` are in X, if they are a sample of it."""
        held = self.rows("oof_indices_")
        return held.positions[held.order] if held.sampled and held.positions is not None else None

    def metric(self, scoring: Any = None) -> Metric:
        """Return the metric that `scoring` names; by default the one of the stack's leaderboard."""
        return self.predictor.metric(scoring, list(self.predictor.kinds.values()))

    def labels(self, proba: np.ndarray) -> np.ndarray:
        """Return the labels that the stack predicts where it gives these probabilities."""
        return decode_labels(self.rule.codes(proba), self.predictor.classes)  # type: ignore[arg-type]

    def outputs(self, X: Any, n_jobs: int | None = -1) -> Blocks:
        """Return what `score_outputs` takes. Those of several batches can be concatenated."""
        return self.predictor.outputs(X, n_jobs)

    def score_outputs(
        self, outputs: Mapping[str, np.ndarray], y: Any, scoring: Any, sample_weight: Any
    ) -> pd.DataFrame:
        """Return the leaderboard of new rows, given their `outputs` and their labels or values."""
        predictor, level2 = self.predictor, self.predictor.level2
        y = checked_target(y, predictor.classes, predictor.target_shape)
        weight = check_weights(sample_weight, len(y))
        check_lengths(outputs[STACK], y=y, sample_weight=weight)
        metric = predictor.metric(scoring, [*predictor.kinds.values(), level2.kind])
        answers = {
            name: (self.model_rules().get(name, DecisionRule()).for_model(kind, metric), block)
            for name, kind in predictor.kinds.items()
            for block in [outputs[name]]
        }
        whole = for_stack(score_method(level2.final), outputs[STACK].shape[1], predictor.classes)
        own = np.hstack([outputs[name] for name in (STACK, STACK_CODES) if name in outputs])
        return new_rows_table(Scorer(metric, y, weight), answers | {STACK: (whole, own)})

    def interval(self, X: Any, level: float, n_jobs: int | None) -> np.ndarray:
        """Return a lower and an upper bound for each row."""
        predictor = self.predictor
        blocks, X = predictor.level1(X, predictor.used, n_jobs)
        predicted = np.ravel(predictor.level2.respond("predict", predictor.features(blocks, X)))
        return self.intervals().around(predicted, np.hstack(list(blocks.values())), level)

    # What the held-out rows show

    def rows(self, what: str) -> HeldOut:
        """Return the held-out rows, or say that `what` needs them."""
        if self.held_out is None:
            raise Unavailable(
                f"{what} needs the training rows' held-out predictions. A slim stack keeps none, "
                "and a model file keeps them only after dstack.save(stack, path, keep_rows=True) "
                "or dstack fit --keep-rows. Use the original stack, or save it again with its "
                "rows."
            )
        return self.held_out

    def cross_fitted(self) -> np.ndarray:
        """Return the stack's own scores for the rows of `held_out`; NaN where there is none."""
        return self._folded("predictions() without X").cross_fitted(self.predictor)

    def predictions(self, X: Any = None, n_jobs: int | None = -1) -> pd.DataFrame:
        """Return each model's predictions and the stack's: of X, or of the held-out rows."""
        predictor = self.predictor
        if X is None:
            return self._folded("predictions() without X").predictions(predictor)
        outputs = predictor.outputs(X, n_jobs)
        names = predictor.shown_names({name: block.shape[1] for name, block in outputs.items()})
        return pd.DataFrame(
            predictor.shown(outputs), X.index if hasattr(X, "iloc") else None, names
        )

    def error_correlation(self) -> pd.DataFrame:
        """Return the correlations of the models' held-out errors."""
        held = self._folded("The correlation of errors", allow_prefit=False)
        return held.error_correlation(self.predictor)

    def leaderboard(self, scoring: Any = None) -> pd.DataFrame:
        """Return each base model's score over the folds."""
        if self.held_out is not None or not self._is_default(scoring):
            return self._leaderboard(scoring)
        kept = self._default_leaderboard()
        table = pd.DataFrame(kept["columns"], pd.Index(kept["models"], name="model"))
        table.attrs.update(kept["attrs"])
        return table

    def cv_scores(self) -> pd.Series:
        """Return the held-out scores of the stack, its best base model and the best constant."""
        kept = self._cv_scores()
        scores = pd.Series(kept["scores"], name="score")
        scores.attrs.update(kept["attrs"])
        return scores

    # These are plain values, so that a stored stack does not depend on the version of pandas.
    @_finding
    def _default_leaderboard(self) -> dict[str, Any]:
        table = self._leaderboard(None)
        return {"models": list(table.index), "columns": table.to_dict("list"), "attrs": table.attrs}

    @_finding
    def _cv_scores(self) -> dict[str, Any]:
        scores = self._folded("cv_score_").scores(self.predictor, self.model_rules())
        return {"scores": scores.to_dict(), "attrs": scores.attrs}

    @_finding
    def model_rules(self) -> dict[str, DecisionRule]:
        """Return the rule by which each base model predicts a class when it is scored."""
        return {} if self.held_out is None else self.held_out.model_rules(self.predictor)

    @_finding
    def contributions(self) -> dict[str, float]:
        """Return each model's share of the change in the output when its columns are shuffled."""
        if self.predictor.passthrough or self.held_out is None:
            raise Unavailable(
                "contributions_ need the training rows, which this stack does not have. They "
                "could not be measured during the fit, because the final estimator does not "
                "predict numbers."
            )
        return self.held_out.contributions(self.predictor, _CONTRIBUTION_ROWS)

    @_finding
    def intervals(self) -> Intervals:
        """Return the model of the intervals' widths."""
        if self.predictor.classes is not None:
            raise Unavailable("predict_interval is for regression.")
        held = self._folded("predict_interval")
        if shape := self.predictor.target_shape:
            raise Unavailable(
                f"predict_interval is for one target, and this stack has {shape[0]}. Fit a stack "
                "for each."
            )
        return held.intervals(self.predictor)

    # Changed copies

    def with_part(self, path: Sequence[str], value: Any) -> FittedStack:
        """Return the stack with one part replaced, as when the user assigns `threshold_`."""
        if "rule" not in path:
            return _replaced(self, path, value)
        # The base models keep the rules that they were given, but the stack's score changes.
        findings = self.findings | {"model_rules": self.model_rules()}
        if self.metric().of_labels:
            findings.pop("_cv_scores", None)
        return _replaced(replace(self, findings=findings), path, value)

    def labelled_by(self, X: Any) -> FittedStack:
        """Return the stack with the index labels that the user's table has for its rows."""
        held = self.held_out
        if held is None or is_lazy(X) or not hasattr(X, "iloc"):
            return self
        if X.index.equals(pd.RangeIndex(len(X))):
            return self
        labels = X.index if held.positions is None else X.index[held.positions]
        return replace(self, held_out=replace(held, labels=labels, had_labels=True))

    def with_findings(self) -> FittedStack:
        """Return a copy with every finding computed, or with the reason why it cannot be."""
        findings = {}
        for name in _FINDINGS:
            try:
                with collecting():
                    findings[name] = getattr(self, name)()
            except Exception as error:  # A stack with no folds, say, is still worth keeping.
                findings[name] = str(error)
        return replace(self, findings=findings)

    def without_rows(self) -> FittedStack:
        """Return a copy that holds nothing of any one training row."""
        return replace(self.with_findings(), held_out=None)

    def slim(self) -> FittedStack:
        """Return a copy without the rows, the list of fits, and models that have no weight."""
        predictor, used = self.predictor, self.predictor.used
        places, level2 = [predictor.names.index(name) for name in used], predictor.level2
        findings = self.with_findings().findings
        with suppress(Unavailable):
            shares = replace(self, findings=findings).contributions()
            findings["contributions"] = {name: shares[name] for name in used}
        weights = level2.weights and {name: level2.weights[name] for name in used}
        predictor = replace(
            predictor,
            names=used,
            estimators=[_slim(predictor.estimators[i]) for i in places],
            methods=[predictor.methods[i] for i in places],
            level2=replace(level2, final=_slim(level2.final), weights=weights),
        )
        return FittedStack(predictor, None, replace(self.log, fits=[], errors={}), findings)

    def for_workers(self) -> FittedStack:
        """Return a light copy that predicts, for the partitions of a Dask collection."""
        return FittedStack(self.predictor, None, FitLog(), copy.copy(self.findings))

    def _leaderboard(self, scoring: Any) -> pd.DataFrame:
        what = "A leaderboard" if scoring is None else "A leaderboard by another metric"
        held, seconds = self._folded(what, allow_prefit=False), dict[str, float]()
        for name in [*self.predictor.names, *held.by_fold]:
            seconds[name] = sum(fit.seconds for fit in self.log.fits if fit.model == name)
        return held.leaderboard(self.predictor, scoring, self.model_rules(), seconds)

    def _is_default(self, scoring: Any) -> bool:
        if isinstance(scoring, str):
            return scorer_name(scoring) == self.metric().name or scoring == self.predictor.scoring
        return scoring is None or scoring is self.predictor.scoring

    def _folded(self, what: str, *, allow_prefit: bool = True) -> HeldOut:
        held = self.rows(what)
        if not (held.tests or (allow_prefit and self.predictor.prefit)):
            raise Unavailable(
                f"{what} needs held-out predictions, and this stack was fitted with no folds "
                "(cv='prefit' or 'in-sample'). Fit it with a number or a splitter as cv."
            )
        return held


def _replaced(value: Any, path: Sequence[str], part: Any) -> Any:
    if not path:
        return part
    return replace(value, **{path[0]: _replaced(getattr(value, path[0]), path[1:], part)})


def _slim(model: Any) -> Any:
    return model.slim() if is_stack(model) else model
