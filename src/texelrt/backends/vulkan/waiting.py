"""Waits for a device. A thread that sleeps in the driver may wake half a millisecond late."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter, sleep
from typing import TypeVar

Result = TypeVar("Result")

# In seconds.
_SHORT = 0.005  # a run that is polled from start to end
_LONG = 0.1  # a run beside which a late end is nothing
_MARGIN, _NAP = 0.0015, 0.0005


class Waiter:
    """Polls at first, and again around the time that the last wait took."""

    def __init__(self, kind: str) -> None:
        self._polls = kind != "software"  # which needs the core
        self._last = 0.0

    def wait(self, is_done: Callable[[], object], block: Callable[[], Result]) -> Result:
        """`block` comes last in any case, and sleeps until the work has ended."""
        start = perf_counter()
        while self._polls and not is_done():
            spent = perf_counter() - start
            if spent > _SHORT and abs(spent - self._last) > _MARGIN:
                if not spent < self._last < _LONG:
                    break
                sleep(_NAP)
        result = block()
        self._last = perf_counter() - start
        return result
