"""All that stored pickles and model files need of earlier releases.

That is a table of old names, a table of the attributes that classes have gained, and one upgrade
step per release. The rest of the package knows only today. Classes at every level call this
module, so it imports none of them: like a pickle, it finds them by name.
"""

from __future__ import annotations

import ast
import copy
import importlib
import re
import sys
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

State = dict[str, Any]

VERSION_KEY, STATE_VERSION = "_dstack_state", 3
"""A pickled stack carries this number. Those of 0.1.0 and 0.2.0, which have none, are 1 and 2."""

NEW_HOMES = {
    "dstack.engine.parcel": "dstack.engine.serialize",
    "dstack.engine.process": "dstack.engine.local.process",
    "dstack.stacking.average": "dstack.models.average",
    "dstack.stacking.evaluation": "dstack.evaluation.verdict",
    "dstack.stacking.record": "dstack.stacking.fit.results",
    "dstack.stacking.results": "dstack.stacking.fit.results",
}
"""Each old module, and the one that has its classes now. An entry is never removed."""

ADDED: dict[str, State] = {
    "BaseStacking": {"scoring": None},
    "StackingClassifier": {"shortcuts": False, "resources": None},
    "StackingRegressor": {"shortcuts": False, "resources": None},
    "AutoStack": {"time": None, "types": None},
    "PoolClassifier": {"prior": False},
    "GreedyClassifier": {"metric": None},
    "GreedyRegressor": {"metric": None},
    "_Auto": {"metric": None, "choice": None},
    "Blockwise": {"max_estimators": None},
    "EarlyStopping": {"n_splits": None},
    "Subsample": {"_prior_factors": None},
    "TableEncoder": {"ranks": (), "origins": ()},
}
"""By class, the attributes that it has gained, with the values that give its earlier behaviour."""


def upgraded(kind: type, state: State) -> State:
    """Return today's state for an object that any release has pickled."""
    state = dict(state)
    if (version := state.pop(VERSION_KEY, 0)) > STATE_VERSION:
        raise ValueError("This stack was pickled by a later release of dstack. Upgrade dstack.")
    ours = [base.__name__ for base in kind.__mro__ if base.__module__.startswith("dstack.")]
    for name in ours if version < STATE_VERSION else ():
        state = copy.deepcopy(ADDED.get(name, {})) | state
    if version or "BaseStacking" not in ours or "estimators_" not in state:
        return state
    if "_rarer" not in state:
        state = _stack_from_0_1(state)
    return _stack_from_0_2(kind.__name__, state)


def upgrade_file(model: Any, manifest: dict[str, Any]) -> None:
    """Give a model from `dstack fit` what only its manifest held."""
    if "target" in manifest and not hasattr(model, "schema_"):
        _schema_from_0_1(model, manifest)
    timed = re.fullmatch(r"\d+ folds? in the order of (.+)", str(manifest.get("folds")))
    if timed and getattr(model, "time", False) is None and hasattr(model.cv, "n_splits"):
        # 0.2.0 handed the times to a splitter, so a clone had no way to find them.
        key, given = resolve_name("dstack.data.cells:key"), ast.literal_eval(timed[1])
        named = (name for name in model.schema_.inputs if key(name) == key(given))
        model.set_params(time=next(named, given), cv=model.cv.n_splits)


def _schema_from_0_1(model: Any, manifest: dict[str, Any]) -> None:
    def pick(entry: dict[str, Any], *keys: str) -> dict[str, Any]:
        return {name: entry[name] for name in keys if name in entry}

    column = resolve_name("dstack.data.columns:Column")
    columns = tuple(
        column(c["name"], c["type"], c.get("categories", []), pick(c, "missing", "range"))
        for c in manifest["columns"]
    )
    source = ("table", "target", "task", "class_rows", "rows", "rows_without_target", "folds")
    model.schema_ = resolve_name("dstack.data.schema:Schema")(
        columns,
        tuple(c.name for c in columns),
        dates=manifest.get("dates"),
        source=pick(manifest, *source),
    )


def _stack_from_0_1(state: State) -> State:
    """Return the state that 0.2.0 would have pickled."""
    held = state["_held_out"]
    rows = resolve_name("dstack.plan.folds:held_out")(held["tests"], len(held["y"]))
    route = resolve_name("dstack.models.metadata:final_route")(
        state["final_estimator_"], [] if held["sample_weight"] is None else ["sample_weight"]
    )
    keywords = {keyword: held[name][rows] for keyword, name in route.items()}
    return state | {
        "shortcuts_": {},
        "_target_shape": held["y"].shape[1:],
        "_rarer": resolve_name("dstack.scoring.metric:rarer_class")(
            held["y"], state.get("classes_")
        ),
        "_predict_routes": {},
        "_held_out": held | {"keywords": keywords, "by_fold": {}},
    }


def _stack_from_0_2(owner: str, state: State) -> State:
    """Gather the loose fitted attributes in a `FittedStack`. The parameters stay where they are."""

    def make(name: str, *values: Any, **fields: Any) -> Any:
        return resolve_name(f"dstack.{name}")(*values, **fields)

    take, passthrough = state.pop, state.get("passthrough", False)
    names = take("_model_names")
    widths = dict(zip(names, take("_n_feature_outs"), strict=True))
    level2 = make(
        "stacking.fit.level2:Level2",
        take("final_estimator_"),
        take("classes_", None),
        take("_final_seen"),
        take("weights_", None),
        make("scoring.decision_rule:DecisionRule", take("threshold_", None)),
    )
    predictor = make(
        "stacking.fitted.predictor:Predictor",
        owner=owner,
        names=names,
        estimators=take("estimators_"),
        methods=take("stack_method_"),
        routes=take("_predict_routes", {}),
        listed=list(take("named_estimators_")),
        level2=level2,
        level2_widths=dict(take("_all_widths", None) or widths),
        passthrough=passthrough,
        prefit=take("_prefit"),
        scoring=state["scoring"],
        target_shape=take("_target_shape"),
        rarer=take("_rarer"),
        schema=take("_schema", None),
        n_features=take("n_features_in_", None),
        feature_names=take("feature_names_in_", None),
    )
    kept = {"contributions": take("contributions_", None), "intervals": take("_intervals", None)}
    kept["intervals"] = take("_no_intervals", None) or kept["intervals"]
    if passthrough and kept["contributions"] is None:
        kept["contributions"] = (
            "contributions_ need the training rows, and were not measured while this stack had "
            "them: it was fitted by dstack 0.1.0, or its final estimator does not predict numbers."
        )
    log = make(
        "stacking.fitted.stack:FitLog",
        take("fits_"),
        take("errors_"),
        take("shortcuts_", {}),
        rows_learnt=take("n_samples_", {}),
    )
    held = _held_out_from_0_2(state) if "oof_" in state else None
    findings = {name: value for name, value in kept.items() if value is not None}
    return state | {
        "fitted_": make("stacking.fitted.stack:FittedStack", predictor, held, log, findings)
    }


def _held_out_from_0_2(state: State) -> Any:
    import numpy as np

    old, positions = state.pop("_held_out"), state.pop("oof_indices_", None)
    tests, labels = old["tests"], old.get("index")
    # The folds' training rows were not kept. Folds in time order never hold out the first rows.
    first = np.full(len(old["y"]), -1)
    for fold in reversed(range(len(tests))):
        first[tests[fold]] = fold
    forward = len(tests) > 1 and first[0] < 0 and (np.diff(first[first >= 0]) >= 0).all()
    codes = resolve_name("dstack.stacking.fitted.held_out:group_codes")
    counting = np.arange(len(first)) if positions is None else positions
    labels = None if labels is None or np.array_equal(labels, counting) else labels
    return resolve_name("dstack.stacking.fitted.held_out:HeldOut")(
        y=old["y"],
        weight=old["sample_weight"],
        groups=None,
        tests=tests,
        forward=list(range(len(tests))) if forward else None,
        oof=state.pop("oof_"),
        by_fold=old["by_fold"],
        keywords={k: codes(v) if k.endswith("groups") else v for k, v in old["keywords"].items()},
        positions=positions,
        sampled=positions is not None,
        labels=labels,
        had_labels=labels is not None,
        stack_scores=state.pop("_cross_fitted", None),
        from_file=True,
    )


class _Finder:
    """Answers an import of an old name with a module that forwards to the new one."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in NEW_HOMES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        home = vars(importlib.import_module(NEW_HOMES[module.__name__]))
        vars(module).update({name: v for name, v in home.items() if not name.startswith("_")})


sys.meta_path.append(_Finder())
