"""Shares work among threads.

Not `concurrent.futures`: it refuses work once the main thread has ended, and a signal handler's
exception can leave its locks held, or its threads writing to memory that is then used again.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from queue import SimpleQueue
from typing import Any

from texelrt.backends.locks import holding

unsettled: set[_Batch] = set()  # those that a worker may still be busy with
_idle: list[SimpleQueue[_Batch]] = []  # each idle worker's inbox


def share(
    function: Callable[[Any], object],
    items: Iterable[Any],
    threads: int,
    meanwhile: Callable[[], object] | None = None,
    each_time: Callable[[], object] | None = None,
) -> None:
    """Calls `function` on every item, on at most so many threads, of which this is one.

    This thread calls `meanwhile` before it joins in, and `each_time` after each item that it does.
    """
    batch = _Batch(function, items)
    helpers = min(threads, len(batch.waiting) + bool(meanwhile)) - 1
    try:
        holding(batch.wanted, batch.lead, helpers, meanwhile, each_time)
    finally:
        batch.settle()
    if batch.errors:
        raise batch.errors.pop(0)


def settle() -> None:
    """Waits for the workers that an exception left behind."""
    for batch in list(unsettled):
        if not batch.wanted.locked():
            batch.settle()


class _Batch:
    def __init__(self, function: Callable[[Any], object], items: Iterable[Any]) -> None:
        self._function, self.waiting = function, deque(items)
        self.wanted = threading.Lock()  # held while the caller is there; workers stop without it
        self.errors: list[BaseException] = []
        self._busy: list[threading.RLock] = []  # a worker holds one as it works

    def lead(
        self,
        helpers: int,
        meanwhile: Callable[[], object] | None,
        each_time: Callable[[], object] | None,
    ) -> None:
        unsettled.add(self)
        for _ in range(helpers):
            _hire(self)
        if meanwhile:
            meanwhile()
        while self._do_one():
            if each_time:
                each_time()

    def help(self) -> None:
        with (busy := threading.RLock()):
            self._busy.append(busy)
            try:
                while self.wanted.locked() and self._do_one():
                    pass
            except BaseException as error:
                self.errors.append(error)
                self.waiting.clear()

    def _do_one(self) -> bool:
        try:
            item = self.waiting.popleft()
        except IndexError:
            return False
        self._function(item)
        return True

    def settle(self) -> None:
        for busy in self._busy:
            holding(busy, self.waiting.clear)
        unsettled.discard(self)


def _hire(batch: _Batch) -> None:
    try:
        _idle.pop().put(batch)
    except IndexError:
        inbox: SimpleQueue[_Batch] = SimpleQueue()
        inbox.put(batch)
        worker = threading.Thread(target=_serve, args=(inbox,), name="texelrt-worker", daemon=True)
        with contextlib.suppress(RuntimeError):  # Python is ending, so the caller does it all
            worker.start()


def _serve(inbox: SimpleQueue[_Batch]) -> None:
    while True:
        inbox.get().help()
        _idle.append(inbox)


def _forget() -> None:
    _idle.clear()
    unsettled.clear()


atexit.register(settle)  # no worker may be in a driver while the process takes it down
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
