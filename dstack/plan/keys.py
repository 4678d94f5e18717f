"""Name each fit by everything that its result depends on, for the cache."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from dstack.cache.fingerprint import Unfingerprintable, fingerprint
from dstack.engine.warnings import warn
from dstack.models.seeds import is_seeded
from dstack.plan.build import Pair
from dstack.plan.fit import Model, Target
from dstack.plan.folds import Split

_COSMETIC = ("display", "print_changed_only")


def cache_keys(pairs: Sequence[Pair], X: Any, target: Target) -> dict[Pair, str]:
    """Return the key of every pair whose parts can all be fingerprinted; warn of the others."""
    config = {name: value for name, value in target.config.items() if name not in _COSMETIC}

    @functools.cache
    def of_data() -> str:
        return fingerprint(
            X.content() if hasattr(X, "survey") else X, target.y, target.classes, config
        )

    @functools.cache
    def of_metadata(name: str) -> str:
        return fingerprint(target.metadata[name])

    @functools.cache
    def of_split(split: Split) -> str:
        sides: list[Any] = [split.train, split.test]
        if hasattr(X, "survey"):
            # These are positions in a sample, within which two folds may not differ.
            sides.append(split.fold)
        return fingerprint(["all" if isinstance(side, slice) else side for side in sides])

    @functools.cache
    def of_model(model: Model) -> str | None:
        try:
            metadata = {keyword: of_metadata(name) for keyword, name in sorted(model.route.items())}
            # Twins with no seed are two draws, and must stay two.
            draw = None if is_seeded(model.estimator) else model.name
            return fingerprint(of_data(), model.estimator, metadata, draw)
        except Unfingerprintable as error:
            warn(f"The fits of {model.name!r} are not cached: {error}")
            return None

    return {
        (model, split): fingerprint(
            of_model(model), of_split(split), None if split.test is None else model.method
        )
        for model, split in pairs
        if of_model(model) is not None
    }
