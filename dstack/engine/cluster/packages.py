"""Find out whether a worker has the packages that a plan needs."""

from __future__ import annotations

import importlib.metadata
import platform
import sys
from collections.abc import Sequence
from contextlib import suppress

import sklearn

from dstack.engine import serialize
from dstack.engine.job import Plan

Versions = dict[str, str | None]
"""By the name of a module; None if it is missing."""


def versions() -> Versions:
    """Return the versions here of those things whose pickles are valid in one release only."""
    return {
        "Python": ".".join(platform.python_version_tuple()[:2]),
        "dstack": sys.modules["dstack"].__version__,
        "sklearn": sklearn.__version__,
    }


def samples(plan: Plan) -> list[bytes]:
    """Return pickles that import what the plan needs: a job of each group, and inputs' types."""
    jobs = {job.cost_class: job for job in plan.jobs}
    packed = []
    for sample in (*jobs.values(), *set(map(type, plan.inputs.values()))):
        with suppress(serialize.Unportable):
            packed.append(serialize.pack(sample, whole=True).data)
    return packed


def survey(expected: Versions, pickles: Sequence[bytes]) -> Versions:
    """On a worker, return what differs from the versions expected, or else what is missing."""
    if found := {name: ours for name, ours in versions().items() if ours != expected.get(name)}:
        return found
    for data in pickles:
        try:
            serialize.unpack(serialize.Serialized(data, []))
        except serialize.Unportable as error:
            # Any other fault is the job's own, and is reported when it runs.
            if isinstance(cause := error.__cause__, ModuleNotFoundError) and cause.name:
                found[cause.name] = None
    return found


def problem(address: str, answer: Versions | BaseException) -> str | None:
    """Put a worker's answer to `survey` into words; None if all is well."""
    remedy = "Install the same packages on the client and on every worker."
    if isinstance(answer, ModuleNotFoundError) and answer.name:
        answer = {answer.name.partition(".")[0]: None}
    if isinstance(answer, BaseException):
        return f"The worker at {address} cannot import dstack: {answer!r}. {remedy}"
    if not answer:
        return None
    module, theirs = next(iter(answer.items()))
    package = sys.modules.get(module.partition(".")[0])
    ours = versions().get(module) or getattr(package, "__version__", "it")
    name = _distribution(module)
    state = f"lacks {name}" if theirs is None else f"has {name} {theirs}"
    return f"The worker at {address} {state}; this client has {ours}. {remedy}"


def _distribution(module: str) -> str:
    """Return the name under which a module is installed."""
    if module == "dstack":
        # An editable install does not list its modules, and "dstack" is another project's name.
        return "dask-stacking"
    return importlib.metadata.packages_distributions().get(module, [module])[0]
