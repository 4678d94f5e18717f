"""Take finished fits out of a plan by finding them in the cache, and store new ones there."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from dstack.cache import keys
from dstack.cache.fingerprint import Unfingerprintable, fingerprint
from dstack.cache.folder import Cache
from dstack.engine.job import Done
from dstack.engine.warnings import warn
from dstack.plan.build import Pair, job_key
from dstack.plan.fit import Model, Target, fault_in
from dstack.plan.folds import Split
from dstack.plan.probe import agrees_here


class CachedFits:
    """The cache's entries for fits on one set of rows."""

    def __init__(
        self, cache: Cache, X: Any, target: Target, *, sampled: bool | None = None
    ) -> None:
        self._cache, self._X, self._target, self._sampled = cache, X, target, sampled
        self._of_model = functools.cache(self._model_key)
        self._of_split = functools.cache(self._split_key)
        self._of_metadata = functools.cache(lambda name: fingerprint(target.metadata[name]))

    def recall(self, pairs: Iterable[Pair]) -> dict[Pair, Done]:
        """Return the outcomes of those fits that are stored, and usable in this process."""
        found = {pair: done for pair in pairs if (done := self._get(*pair)) is not None}
        # If a stored model predicts differently here, none of its stored fits can be trusted.
        differing = {model for (model, _), done in found.items() if not agrees_here(done.value)}
        return {pair: done for pair, done in found.items() if pair[0] not in differing}

    def store(self, pair: Pair, done: Done) -> None:
        """Keep a finished fit."""
        if (key := self._key(*pair)) is not None:
            entry = {name: getattr(done, name) for name in _STORED}
            self._cache.put(key, entry | {"checked": True}, pair[0].estimator)

    def _get(self, model: Model, split: Split) -> Done | None:
        key = self._key(model, split)
        if key is None or (entry := self._cache.get(key, model.estimator)) is None:
            return None
        result = entry["value"]
        # The user's code may have been another on the worker that made the fit, unless the entry
        # says that the two were compared. A probe was only ever taken after that.
        checked = entry.pop("checked", False) or "probe" in result or model.own_code is None
        lacking = (split.keep and result["estimator"] is None) or (
            model.out_of_bag and "out_of_bag" not in result
        )
        if lacking or not checked or fault_in(model, result["columns"]):
            return None
        return Done(job_key(model, split), **entry)

    def _key(self, model: Model, split: Split) -> str | None:
        if (of_model := self._of_model(model)) is None:
            return None
        method = None if split.test is None else model.method
        return keys.fit_key(of_model, self._of_split(split), method)

    @functools.cached_property
    def _data_key(self) -> str:
        X, target = self._X if self._sampled is False else self._X.content(), self._target
        return keys.data_key(X, target.y, target.classes, target.config)

    def _model_key(self, model: Model) -> str | None:
        route = model.route | {f"{model.method}:{k}": v for k, v in model.predict_route.items()}
        try:
            metadata = {keyword: self._of_metadata(name) for keyword, name in sorted(route.items())}
            return keys.model_key(self._data_key, model.name, model.estimator, metadata)
        except Unfingerprintable as error:
            warn(f"The fits of {model.name!r} are not cached: {error}")
            return None

    def _split_key(self, split: Split) -> str:
        if self._sampled is None:
            return keys.split_key(*self._X.sides(split))
        # Two folds can have the same rows within a sample, and different ones outside it.
        return keys.split_key(split.train, split.test, *([split.fold] if self._sampled else []))


_STORED = ("value", "started", "seconds", "worker", "notices")
