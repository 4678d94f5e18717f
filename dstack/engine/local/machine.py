"""What this machine has for jobs: cores, memory, and a card for each job that needs a GPU."""

from __future__ import annotations

import itertools
import math
import os
import sys
from contextlib import suppress
from pathlib import Path

import joblib
import psutil

from dstack.engine.job import Job

_CONTROL_GROUPS, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
CARDS_VARIABLE = "CUDA_VISIBLE_DEVICES"
_GPU = "GPU"

Unit = tuple[str, str]
"""A resource's name, and which one: a card, or "" for the only one."""


def cpu_limit() -> int:
    """Return the most cores that a container, a CPU affinity or a Slurm job lets a program use."""
    allowed = joblib.cpu_count()
    limits = [allowed if allowed < (os.cpu_count() or 1) else sys.maxsize]
    # Slurm binds a job to its cores only if the site has set that up.
    slurm = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE", "")
    return max(1, min([*limits, int(slurm)] if slurm.isdigit() else limits))


def private_memory(pid: int) -> int:
    """Return a process's bytes in RAM, without the files that it shares; zero if it has ended."""
    try:
        memory = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0
    return memory.rss - getattr(memory, "shared", 0)


def available_memory() -> int:
    """Return the bytes that this program can still take, on the machine and in its control group.

    A container's limit and a Slurm job's are both those of a control group, of version 1 or 2.
    """
    available = [psutil.virtual_memory().available]
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        limit = "memory.limit_in_bytes" if controllers else "memory.max"
        # The cache of files counts towards the limit too, but is freed on demand.
        kept = ("total_rss", "total_shmem") if controllers else ("anon", "shmem")
        own = Path(group.lstrip("/"))
        for folder in (_CONTROL_GROUPS / controllers / each for each in (own, *own.parents)):
            # A folder may be hidden from a container, and a limit may be "max".
            with suppress(OSError, ValueError):
                most = int((folder / limit).read_text())
                if most < psutil.virtual_memory().total:
                    use = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    available.append(most - sum(int(use.get(name, 0)) for name in kept))
    return max(0, min(available))


class Resources:
    """The units that one run's jobs hold: a card of CUDA_VISIBLE_DEVICES for each GPU job.

    The size of any other resource is unknown, so the jobs that need it run one at a time.
    """

    def __init__(self, *, processes: bool) -> None:
        """Only in worker `processes` can jobs be given different cards."""
        listed = [card.strip() for card in os.environ.get(CARDS_VARIABLE, "").split(",")]
        # CUDA ignores all from the first invalid entry on, and "-1" is the usual way to list none.
        valid = itertools.takewhile(lambda card: card and not card.startswith("-"), listed)
        self._cards = list(dict.fromkeys(valid))
        self._processes = processes
        self._held: set[Unit] = set()

    def check(self, job: Job) -> None:
        """Refuse a job that could never start."""
        if 0 < len(self._cards) < job.resources.get(_GPU, 0):
            raise ValueError(
                f"{job.cost_class!r} needs {job.resources[_GPU]:g} of the resource {_GPU!r}, but"
                f" {CARDS_VARIABLE} lists {len(self._cards)}. List more cards, or ask for fewer."
            )

    def are_free(self, job: Job) -> bool:
        """Whether the job can have all that it names now."""
        return not job.resources or self._find(job) is not None

    def acquire(self, job: Job) -> list[Unit]:
        """Return the units that the job holds from now on."""
        units = self._find(job) or []
        self._held.update(units)
        return units

    def release(self, units: list[Unit]) -> None:
        """Make units free again."""
        self._held.difference_update(units)

    def visible_cards(self, units: list[Unit]) -> str | None:
        """Return the holder's CUDA_VISIBLE_DEVICES; None if the caller's will do."""
        cards = [card for name, card in units if name == _GPU and card]
        return ",".join(cards) if 0 < len(cards) < len(self._cards) else None

    def _find(self, job: Job) -> list[Unit] | None:
        units = []
        for name, amount in job.resources.items():
            every = self._cards if name == _GPU and self._cards else [""]
            count = min(math.ceil(amount), len(every))
            if count and (job.in_caller or not self._processes):
                count = len(every)
            free = [(name, each) for each in every if (name, each) not in self._held]
            if len(free) < count:
                return None
            units += free[:count]
        return units
