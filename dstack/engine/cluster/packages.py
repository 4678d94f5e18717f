"""Find out whether a worker has the libraries that the jobs use, in the client's versions."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import platform
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import cloudpickle

from dstack.engine import serialize

Versions = dict[str, str | None]
"""By the name of a module; None if it is missing."""

_ALWAYS = ("Python", "dstack", "sklearn", "numpy", "scipy")
# These keep their pickles and their results through the patch releases of one minor version.
_STABLE = ("numpy", "scipy", "pandas")
_REMEDY = "Install the same packages on the client and on every worker."


def libraries_of(modules: Iterable[str]) -> list[str]:
    """Return the libraries that these modules belong to, and those that every job uses."""
    tops = {name.partition(".")[0] for name in modules}
    by_value = cloudpickle.list_registry_pickle_by_value()
    others = tops - {*_ALWAYS, *sys.stdlib_module_names, *by_value, "cloudpickle"}
    return [*_ALWAYS, *sorted(others - {"__main__"})]


def version(module: str) -> str | None:
    """Return a library's version in this process: "" if it has none, None if it is missing."""
    if module == "Python":
        return ".".join(platform.python_version_tuple()[:2])
    try:
        found = getattr(importlib.import_module(module), "__version__", None)
    except ModuleNotFoundError:
        return None
    with suppress(importlib.metadata.PackageNotFoundError):
        found = found or importlib.metadata.version(module)
    return str(found or "")


def differences(expected: Versions, samples: Sequence[bytes]) -> Versions:
    """On a worker, return the versions that are not those expected, and what is missing."""
    # Another Python must not load the samples' bytecode.
    if (python := version("Python")) != expected["Python"]:
        return {"Python": python}
    found = {name: here for name in expected if (here := version(name)) != expected[name]}
    if all(_is_patch(name, here, expected[name]) for name, here in found.items()):
        found |= dict.fromkeys(serialize.load_samples(samples))
    return found


def problem(address: str, answer: Versions | BaseException) -> str | None:
    """Say why a worker that gave these `differences` cannot be used; None if it can."""
    if isinstance(answer, ModuleNotFoundError) and answer.name:
        answer = {answer.name.partition(".")[0]: None}
    if isinstance(answer, BaseException):
        return f"The worker at {address} cannot import what the fits need: {answer!r}. {_REMEDY}"
    for module, theirs in answer.items():
        if not _is_patch(module, theirs, version(module)):
            return f"The worker at {address} {_describe(module, theirs)}. {_REMEDY}"
    return None


def version_warnings(answer: Mapping[str, str | None]) -> list[str]:
    """Put into words the `differences` of a worker that can be used."""
    return [
        f"A worker {_describe(module, theirs)}, so answers may differ slightly. {_REMEDY}"
        for module, theirs in answer.items()
    ]


def _is_patch(module: str, one: str | None, other: str | None) -> bool:
    return module in _STABLE and str(one).split(".")[:2] == str(other).split(".")[:2]


@functools.cache
def _package_names() -> Mapping[str, list[str]]:
    """Return what to install for each module. Reading that takes up to a second."""
    # An editable install does not list its modules, and "dstack" is another project's name.
    return {**importlib.metadata.packages_distributions(), "dstack": ["dask-stacking"]}


def _describe(module: str, theirs: str | None) -> str:
    name = _package_names().get(module, [module])[0]
    state = f"lacks {name}" if theirs is None else f"has {name} {theirs or 'with no version'}"
    return f"{state}; this client has {version(module.partition('.')[0]) or 'it'}"
