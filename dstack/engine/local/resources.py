"""Share out this machine's resources: a card of CUDA_VISIBLE_DEVICES for each GPU job.

Of any other resource nothing is known, so the jobs that name it take turns.
"""

from __future__ import annotations

import itertools
import math
import os

from dstack.engine.job import Job

CARDS_VARIABLE = "CUDA_VISIBLE_DEVICES"
_GPU = "GPU"

Unit = tuple[str, str]
"""A resource's name, and which one: a card, or "" for the only one."""


class Resources:
    """The units that one run's jobs hold."""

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
