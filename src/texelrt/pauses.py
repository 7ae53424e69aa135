"""Lets a thread plan in the background without holding up the others.

A thread that calls a driver gives up the interpreter, and waits 5 ms to get it back from one that
computes. A run makes hundreds of such calls, so the planning thread has to step aside by itself.
"""

from __future__ import annotations

import gc
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock, get_ident

_SLICE, _LONGEST_REST = 0.004, 0.02  # seconds
_NEVER = 2**30


class Cancelled(BaseException):
    """Not an `Exception`, so that no handler of faults takes it for one."""


class Background:
    """A thread's work, which rests as long as it has run."""

    def __init__(self) -> None:
        self.cancelled = False
        self._since = time.perf_counter()

    @contextmanager
    def on_this_thread(self) -> Iterator[None]:
        """Meanwhile nothing reaches the collector's oldest generation.

        Planning makes enough objects to set off a full collection, which stops every thread for
        50 ms in a small program and far longer in a large one.
        """
        with _counting:
            if not _backgrounds:
                _thresholds[:] = gc.get_threshold()
                gc.set_threshold(_thresholds[0], _NEVER)
            _backgrounds[get_ident()] = self
        try:
            yield
        finally:
            with _counting:
                del _backgrounds[get_ident()]
                if not _backgrounds:
                    _restore_collector()

    def pause(self) -> None:
        if (worked := time.perf_counter() - self._since) > _SLICE:
            time.sleep(min(worked, _LONGEST_REST))
            self._since = time.perf_counter()
        if self.cancelled:
            raise Cancelled


_backgrounds: dict[int, Background] = {}
_thresholds: list[int] = []  # the program's own
_counting = RLock()


def pause() -> None:
    """For the loops of planning. It does nothing on other threads."""
    if _backgrounds and (background := _backgrounds.get(get_ident())):
        background.pause()


def in_background() -> bool:
    return get_ident() in _backgrounds


def _restore_collector() -> None:
    if gc.get_threshold()[1] == _NEVER:
        gc.set_threshold(*_thresholds)


def _forget() -> None:
    """A forked child has none of the threads."""
    _backgrounds.clear()
    _restore_collector()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
