"""Decides when a shape deserves a plan of its own, and builds that while another plan serves."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from texelrt.backends.locks import holding
from texelrt.errors import TexelError
from texelrt.pauses import Background, Cancelled

Result = TypeVar("Result")

NEAR = 2  # the factor in any size up to which a plan's tiles are about as good as new ones
_FAR_RUNS = 4  # beyond that, before a plan is built
_REPEATS, _WINDOW = 16, 64  # a shape that comes so often in so many runs gets its own tiles
_FREE_JOBS = 12  # each later one is followed by a longer wait, since planning slows the runs


class Steering:
    """The sizes that a plan's schedules were chosen for. It is right at others, but slower."""

    def __init__(self, sizes: Callable[[Sequence[int]], list[int]], planned: Sequence[int]) -> None:
        self.sizes, self.planned = sizes, planned

    def distance(self, symbols: Sequence[int]) -> float:
        """The largest factor by which a size differs."""
        worst = 1.0
        for size, planned in zip(self.sizes(symbols), self.planned, strict=True):
            if size != planned:
                worst = max(worst, max(size, planned) / max(1, min(size, planned)))
        return worst


class Demand:
    """Counts the runs that had to take a plan for other sizes."""

    def __init__(self) -> None:
        self._far = 0
        self._recent: Counter[tuple[int, ...]] = Counter()

    def is_enough(self, sizes: tuple[int, ...], distance: float) -> bool:
        """Notes one more, and says whether to plan for it."""
        if self._recent.total() >= _WINDOW:
            self._recent.clear()
        self._recent[sizes] += 1
        self._far += distance > NEAR
        if self._recent[sizes] < _REPEATS and (distance <= NEAR or self._far < _FAR_RUNS):
            return False
        self._far = self._recent[sizes] = 0
        return True


class _Job(Background, Generic[Result]):
    def __init__(self, owner: Hashable, work: Callable[[], Result]) -> None:
        super().__init__()
        self.owner, self._work, self.began = owner, [work], time.monotonic()
        self.result: Result | None = None
        self.ended: float | None = None
        self._busy = threading.RLock()  # a collection on its own thread may close its session

    def run(self) -> None:
        # A fault is not reported: the plan that serves is right, and no caller waits for this one.
        with self._busy, self.on_this_thread(), contextlib.suppress(Cancelled, TexelError):
            try:
                self.pause()
                self.result = self._work.pop()()
            finally:
                self.ended = time.monotonic()

    def cancel(self) -> None:
        self.cancelled = True
        holding(self._busy, self._work.clear)


class Replanner(Generic[Result]):
    """One job at a time. Only the thread whose turn it is calls these."""

    def __init__(self) -> None:
        self.job: _Job[Result] | None = None
        self._count, self._free_at = 0, 0.0

    def is_free(self) -> bool:
        """A result that its owner has not come for is given up."""
        if (job := self.job) is None:
            return time.monotonic() >= self._free_at
        return job.ended is not None and time.monotonic() > 2 * job.ended - job.began + 1

    def start(self, owner: Hashable, work: Callable[[], Result]) -> None:
        self.job = job = _Job(owner, work)
        _jobs.add(job)
        with contextlib.suppress(RuntimeError):  # Python is ending
            threading.Thread(target=job.run, name="texelrt-planner", daemon=True).start()

    def collect(self, owner: Hashable) -> Result | None:
        job = self.job
        if job is None or job.ended is None or job.owner != owner:
            return None
        self.job, self._count = None, self._count + 1
        failures = _FREE_JOBS * (job.result is None)
        wait = (job.ended - job.began) * max(0, self._count + failures - _FREE_JOBS)
        self._free_at = job.ended + wait
        return job.result

    def cancel(self) -> None:
        """Comes before anything else plans, or gives back what a plan may use."""
        if self.job:
            self.job.cancel()
            self.job = None


_jobs: WeakSet[_Job[Any]] = WeakSet()


@atexit.register
def _cancel_all() -> None:
    """No thread may be in a driver while the process takes it down."""
    for job in list(_jobs):
        job.cancel()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_jobs.clear)
