"""What scikit-learn expects of an estimator made of named models: parameters, tags, routing."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

from sklearn.base import BaseEstimator, MetaEstimatorMixin, is_classifier
from sklearn.utils import Bunch, Tags, get_tags
from sklearn.utils.metadata_routing import UNUSED, MetadataRouter

from dstack.data.sklearn_private import visual_block
from dstack.stacking.parameters import CONSTRAINTS, Parameters, check_parameters, is_dropped
from dstack.stacking.routing import router_of


class Composition(MetaEstimatorMixin, BaseEstimator):
    """The bookkeeping of a stack, with none of its algorithm."""

    estimators: list[tuple[str, Any]]
    final_estimator: Any
    cv: Any
    _default_final: Callable[[], Any]

    # The stack only passes these on, so it has no requests of its own.
    __metadata_request__fit = {"groups": UNUSED, "sample_weight": UNUSED}  # noqa: RUF012

    _parameter_constraints = CONSTRAINTS

    # Stacks that were pickled before these parameters existed find their defaults here.
    scoring: Any = None
    shortcuts: Any = False
    resources: Any = None

    def _parameters(self) -> Parameters:
        """Check all that can be checked without data, and return the parameters as a value."""
        self._validate_params()
        own = self.get_params(deep=False)
        names = [name for name in (*CONSTRAINTS, "scheduler", "memory") if hasattr(self, name)]
        parameters = Parameters(
            owner=type(self).__name__,
            classifier=is_classifier(self),
            default_final=self._default_final,
            **{name: getattr(self, name) for name in names},
        )
        check_parameters(parameters, set(own))
        return parameters

    @property
    def named_estimators(self) -> Bunch:
        """The unfitted base models, by name."""
        return Bunch(**dict(self.estimators))

    def _named(self) -> dict[str, Any]:
        """Parameters are checked in `fit`, so until then `estimators` may be anything."""
        try:
            return dict(self.estimators) if isinstance(self.estimators, list) else {}
        except (TypeError, ValueError):
            return {}

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters; with `deep`, each base model and its parameters too."""
        parameters = super().get_params(deep=deep)
        for name, model in self._named().items() if deep else ():
            parameters[name] = model
            if hasattr(model, "get_params") and not isinstance(model, type):
                parameters.update({f"{name}__{k}": v for k, v in model.get_params().items()})
        return parameters

    def set_params(self, **params: Any) -> Self:
        """Set parameters. `name=model` replaces a base model, and `name="drop"` leaves it out."""
        self.estimators = params.pop("estimators", self.estimators)
        if replaced := {name: params.pop(name) for name in self._named() if name in params}:
            self.estimators = [(name, replaced.get(name, old)) for name, old in self.estimators]
        return super().set_params(**params)

    def _final_template(self) -> Any:
        """Return the estimator that says what level 2 can do, fitted if there is one."""
        if hasattr(self, "final_estimator_"):
            return self.final_estimator_
        unnamed = self.final_estimator is None or isinstance(self.final_estimator, str)
        return self._default_final() if unnamed else self.final_estimator

    def get_metadata_routing(self) -> MetadataRouter:
        """Route `fit`'s metadata to the base models and the splitter, `predict`'s to level 2."""
        return router_of(type(self).__name__, self.estimators, self.cv, self._final_template())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        # An invalid model is for `fit` to report.
        with suppress(AttributeError, TypeError, ValueError):
            inputs = [get_tags(m).input_tags for _, m in self.estimators if not is_dropped(m)]
            tags.input_tags.allow_nan = all(each.allow_nan for each in inputs)
            tags.input_tags.sparse = all(each.sparse for each in inputs)
        return tags

    def _sk_visual_block_(self) -> Any:
        names, models = zip(*self.estimators, strict=True)
        final = self._default_final() if self.final_estimator is None else self.final_estimator
        levels = (
            visual_block("parallel", models, names=names, dash_wrapped=False),
            visual_block("parallel", [final], names=["final_estimator"], dash_wrapped=False),
        )
        return visual_block("serial", levels, dash_wrapped=False)
