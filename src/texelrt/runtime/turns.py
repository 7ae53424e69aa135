"""Lets one caller at a time use an engine."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from texelrt.backends import forks, workers
from texelrt.backends.locks import holding
from texelrt.errors import TexelError

Result = TypeVar("Result")


class Reentered(TexelError):
    """A thread asked for a turn in the middle of its own."""


class Turns:
    """Other threads wait. The thread whose turn it is cannot, so it is refused.

    Locks hold all the state, since the interpreter releases them however a turn ends.
    """

    def __init__(self, what: str) -> None:
        self._what = what
        self.renew()

    def renew(self) -> None:
        """For a forked child too, which lacks the thread that may hold the old locks."""
        self._threads: AbstractContextManager[Any] = threading.RLock()
        self._inside = threading.Lock()

    def take(self, work: Callable[..., Result], *args: Any) -> Result:
        result: Result = holding(self._threads, self._enter, work, args)
        return result

    def _enter(self, work: Callable[..., Result], args: tuple[Any, ...]) -> Result:
        if self._inside.locked():
            raise Reentered(
                f"{self._what} is already running on this thread; "
                "a signal handler or a callback cannot start another until it ends"
            )
        if workers.unsettled:
            workers.settle()
        return holding(self._inside, work, *args)

    def refuse_all(self) -> None:
        """For a forked child, which cannot use the engine."""
        self._threads = forks.Refusal()
