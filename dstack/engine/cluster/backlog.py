"""Show the scheduler the work that the client is holding back.

Jobs are submitted only as threads come free, so the scheduler would see none waiting. Then an
adaptive cluster would not grow, and the memory manager would drop a worker's copy of X between
two of its jobs. Both go by waiting tasks. So waiting jobs are stood in for by tasks that need the
inputs, and that are tied to a worker which does not exist.
"""

from __future__ import annotations

from collections.abc import Iterable

from distributed import Future

from dstack.engine.cluster.link import Link

_NOWHERE = "dstack-backlog"
# Each costs the scheduler a little, so a long backlog is shown this far ahead of the workers.
_MOST_PER_THREAD = 2
_MOST_AT_LEAST = 64
# Few enough at a time that no job waits for them.
_BATCH = 8


class Backlog:
    """The stand-ins of one run."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._inputs: list[Future] = []
        self._stand_ins: list[Future] = []

    def keep(self, inputs: Iterable[Future], *, workers: int) -> None:
        """From now on, have every worker keep its copies of these."""
        self._inputs = list(inputs)
        self._link.release(*self._stand_ins)
        self._stand_ins = [self._stand_in() for _ in range(workers)]

    def show(self, jobs: int, *, workers: int, threads: int) -> None:
        """Show this many waiting jobs. The memory manager leaves one copy per waiting task."""
        most = max(_MOST_AT_LEAST, _MOST_PER_THREAD * threads)
        wanted = max(min(jobs, most), workers) if jobs else 0
        missing = min(_BATCH, wanted - len(self._stand_ins))
        self._stand_ins += [self._stand_in() for _ in range(missing)]
        self._link.release(*self._stand_ins[wanted:])
        del self._stand_ins[wanted:]

    def _stand_in(self) -> Future:
        return self._link.submit(("backlog", "job"), (len, self._inputs), _NOWHERE)
