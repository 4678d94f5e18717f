"""What the engine is given (a plan of jobs) and what it gives back (events)."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

Notice = tuple[type[Warning], str]
"""A warning's category and message."""

MAX_ATTEMPTS = 4
"""How often a job is started before the loss of its worker counts as the job's fault."""


@dataclass(frozen=True)
class Job:
    """One call, `body(*values of needs)`. A body never writes into its arguments."""

    key: str
    """Unique in the plan, and the name that a dashboard shows."""
    body: Callable[..., Any] = field(repr=False, compare=False)
    needs: tuple[str, ...]
    """Keys of the plan's inputs, or of jobs that are not gathered."""
    cost_class: str
    """Groups similar jobs. A run's `Order` distinguishes them only by their sizes."""
    size: float = 1.0
    gather: bool = True
    """False leaves the value with the workers, until the last job that needs it has ended."""
    after: tuple[str, ...] = ()
    """Keys of earlier jobs that must have ended, in whatever way, before this one starts."""
    durable: bool = False
    """Whether the value, though not gathered, is small and must outlive the loss of a worker."""
    lasting: bool = False
    """Whether the value, not gathered, stays for later jobs until this one is cancelled."""
    failure_group: str | None = None
    """The jobs of a failure group end, with no outcome, when one of them fails."""
    priority: float = 0
    """Ready jobs of higher priority start first. A job that others need has the best of theirs.

    Below zero is for jobs that may well be cancelled. The calling thread leaves those to workers.
    """
    resources: Mapping[str, float] = field(default_factory=dict, hash=False)
    """What the job holds while it runs, as Dask's workers declare it: `{"GPU": 1}`."""
    in_caller: bool = False
    """Whether the job runs on a thread of the calling process, unpickled, on every scheduler.

    Inputs reach it as they were given. The values of other jobs are fetched for it.
    """
    exclusive: bool = False
    """Whether no other job of the run may run beside it. Among equal priorities it goes last."""


@dataclass(frozen=True)
class Plan:
    """Jobs, each listed after those it needs, and the data that they start from."""

    jobs: tuple[Job, ...]
    inputs: Mapping[str, Any] = field(repr=False)


@dataclass(frozen=True)
class Started:
    """The job has been handed to a worker. A job that is started again is announced again."""

    key: str
    at: float
    """A reading of `time.monotonic`."""


@dataclass(frozen=True)
class Done:
    """The job returned. `value` is None if the job is not gathered."""

    key: str
    value: Any
    started: float
    """Seconds since the epoch."""
    seconds: float
    worker: str
    notices: tuple[Notice, ...] = ()
    cpu_seconds: float = 0.0
    """Of all its threads. Zero where other jobs shared its process."""

    def without_value(self) -> Done:
        """Return the outcome as reported for a job that is not gathered."""
        return replace(self, value=None)


@dataclass(frozen=True)
class Failed:
    """The job, or one that it needs, raised or kept killing its worker."""

    key: str
    error: BaseException


Event = Started | Done | Failed


@dataclass(frozen=True)
class Settings:
    """Where and how a plan runs."""

    scheduler: str | None = None
    n_jobs: int | None = -1
    deadline: float | None = None
    """A reading of `time.monotonic`.

    A live run does not enforce it. It only puts every job in a process that can be ended.
    """
    isolate: bool = False
    """Whether a job that crashes must be kept from crashing the caller."""
    one_thread: bool = False
    """Whether `n_jobs=1` also means one thread. Otherwise a job has as many as it asks for."""
