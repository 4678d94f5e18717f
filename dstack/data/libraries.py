"""Find out whether optional libraries work, and say what to do about those that do not.

Only an import can tell. LightGBM and XGBoost install without the OpenMP runtime that they need,
and then raise errors of their own when they are imported.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterable, Mapping

_NEED_OPENMP = {"lightgbm", "xgboost"}
_INSTALL_OPENMP = {
    "darwin": "run `brew install libomp`",
    "win32": "install the Microsoft Visual C++ Redistributable",
    "linux": "install libgomp (`apt install libgomp1` on Debian and Ubuntu)",
}


def import_errors(libraries: Iterable[str]) -> dict[str, Exception]:
    """Import the libraries, and return the error of each one that cannot be imported.

    Imports take time, so ask only about libraries that are about to be used.
    """
    errors = {}
    for library in sorted(libraries):
        try:
            importlib.import_module(library)
        except Exception as error:
            errors[library] = error
    return errors


def remedy(errors: Mapping[str, Exception]) -> str:
    """Return sentences that say why each library cannot be imported, and what to do about it."""
    missing = [name for name, error in errors.items() if _is_missing(name, error)]
    sentences = [_describe_broken(name, errors[name]) for name in errors if name not in missing]
    if missing:
        subject = f"{', '.join(missing)} {'is' if len(missing) == 1 else 'are'}"
        sentences.append(f"{subject} not installed: run `pip install {' '.join(missing)}`.")
    return " ".join(sentences)


def require(library: str, feature: str) -> None:
    """Raise ImportError, with the remedy, unless the library that `feature` needs works."""
    if errors := import_errors([library]):
        error = errors[library]
        kind = ModuleNotFoundError if _is_missing(library, error) else ImportError
        raise kind(f"{feature} needs {library}. {remedy(errors)}", name=library) from error


def _is_missing(library: str, error: Exception) -> bool:
    return isinstance(error, ModuleNotFoundError) and error.name == library


def _describe_broken(library: str, error: Exception) -> str:
    cause = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
    advice = f"Run `pip install --force-reinstall {library}`."
    if library in _NEED_OPENMP and sys.platform in _INSTALL_OPENMP:
        advice = f"The usual cause is a missing OpenMP runtime: {_INSTALL_OPENMP[sys.platform]}."
    return f"{library} is installed but cannot be imported ({cause}). {advice}"
