"""Keep the modules that stored pickles name importable after their classes have moved."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

NEW_HOMES = {
    "dstack.engine.parcel": "dstack.engine.serialize",
    "dstack.engine.process": "dstack.engine.local.process",
    "dstack.stacking.average": "dstack.models.average",
    "dstack.stacking.evaluation": "dstack.evaluation.verdict",
    "dstack.stacking.record": "dstack.stacking.results",
}
"""Each old module, and the one that has its classes now. An entry is never removed."""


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
