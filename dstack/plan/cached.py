"""Take finished fits out of a plan by finding them in the cache, and store new ones there.

A fit's key names everything that its result depends on. Users' caches hold these keys, so what goes
into the key of an existing kind of fit never changes.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

from dstack.cache.fingerprint import Unfingerprintable, fingerprint
from dstack.cache.folder import Cache
from dstack.engine.job import Done
from dstack.engine.warnings import warn
from dstack.models.seeds import is_seeded
from dstack.plan.build import Pair, job_key
from dstack.plan.fit import Model, Target, fault_in
from dstack.plan.folds import Split
from dstack.plan.probe import agrees_here
from dstack.plan.rows import Rows

_STORED = ("value", "started", "seconds", "worker", "notices")
_COSMETIC = ("display", "print_changed_only")


class CachedFits:
    """The cache's entries for fits on one set of rows."""

    def __init__(self, cache: Cache, rows: Rows, target: Target) -> None:
        self._cache, self._rows, self._target = cache, rows, target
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
        # The worker that made the fit may have had different user code, unless the entry says that
        # the code was compared. A probe is only taken after that comparison.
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
        return fingerprint(of_model, self._of_split(split), method)

    @functools.cached_property
    def _data_key(self) -> str:
        target = self._target
        config = {name: value for name, value in target.config.items() if name not in _COSMETIC}
        return fingerprint(self._rows.content(), target.y, target.classes, config)

    def _model_key(self, model: Model) -> str | None:
        route = model.route | {f"{model.method}:{k}": v for k, v in model.predict_route.items()}
        # Two equal models without seeds are different random draws, so they need different keys.
        twin = None if is_seeded(model.estimator) else model.name
        try:
            metadata = {keyword: self._of_metadata(name) for keyword, name in sorted(route.items())}
            return fingerprint(self._data_key, model.estimator, metadata, twin)
        except Unfingerprintable as error:
            warn(f"The fits of {model.name!r} are not cached: {error}")
            return None

    def _split_key(self, split: Split) -> str:
        sides = self._rows.sides(split)
        return fingerprint(["all" if isinstance(side, slice) else side for side in sides])
