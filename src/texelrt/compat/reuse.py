"""Opens a model once, however often a program does. Some open theirs for every request."""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Callable, Hashable
from functools import cached_property
from weakref import WeakSet, WeakValueDictionary

from texelrt.graph.inference import inferred_outputs
from texelrt.graph.model import Model, Port
from texelrt.session import InferenceSession

# Of the models that are kept open after the program has dropped them.
_MOST_KEPT, _MOST_KEPT_BYTES = 8, 2**29
_COARSEST_CLOCK = 2.0  # seconds between the times that a file system can tell apart


class Stamp:
    """Tells whether a file is still what it was."""

    def __init__(self, path: str) -> None:
        self._path, self._status = path, _status(path)
        # A file that is this new could be written again and keep its times.
        self._digest = self._contents() if self._is_new() else None

    def holds(self) -> bool:
        if self._status is None or _status(self._path) != self._status:
            return False
        if self._digest is not None:
            is_new = self._is_new()
            if self._contents() != self._digest:
                return False
            self._digest = self._digest if is_new else None
        return True

    def _is_new(self) -> bool:
        return bool(self._status and abs(time.time() - self._status[0] / 1e9) < _COARSEST_CLOCK)

    def _contents(self) -> bytes:
        try:
            with open(self._path, "rb") as file:
                return hashlib.file_digest(file, "sha256").digest()
        except OSError:
            return b""


class Opened:
    """A session of texelrt's, for all who opened its model."""

    def __init__(self, session: InferenceSession, stamps: list[Stamp]) -> None:
        self.session, self.stamps = session, stamps
        self.users: WeakSet[object] = WeakSet()

    @property
    def model(self) -> Model:
        return self.session._model

    @cached_property
    def inferred(self) -> list[Port]:
        return inferred_outputs(self.model.graph, self.model.graph.inputs, {})

    def is_current(self) -> bool:
        return all(stamp.holds() for stamp in self.stamps)

    def leave(self, user: object) -> None:
        """The last user to leave in this way closes it."""
        self.users.discard(user)
        if not self.users:
            for key in [key for key, opened in list(_open.items()) if opened is self]:
                _open.pop(key, None)
            _kept[:] = [entry for entry in _kept if entry[0] is not self]
            self.session.close()

    def __reduce__(self) -> tuple[object, ...]:
        return Opened, (self.session, self.stamps)


_open: WeakValueDictionary[Hashable, Opened] = WeakValueDictionary()
_kept: list[tuple[Opened, int]] = []  # with their weights' bytes; the newest is first


def shared(key: Hashable, make: Callable[[], Opened]) -> Opened:
    stale = opened = _open.get(key)
    if opened is None or not opened.is_current():
        opened = make()
        if any("seed" in node.attributes for node in opened.model.graph.nodes):
            return opened  # each session draws its numbers from their start
        _open[key] = opened
    size = sum(array.nbytes for array in opened.model.graph.constants.values())
    # Windows lets nobody replace or remove a mapped file.
    keeps = size <= _MOST_KEPT_BYTES and not opened.model.external_files
    kept = [(opened, size)] * keeps + [entry for entry in _kept if entry[0] not in (opened, stale)]
    while len(kept) > _MOST_KEPT or sum(size for _, size in kept) > _MOST_KEPT_BYTES:
        kept.pop()
    _kept[:] = kept
    return opened


def forget() -> bool:
    """Lets go of the models that the program has dropped, and tells whether there were any."""
    idle = any(not opened.users for opened, _ in _kept)
    _kept.clear()
    return idle


def _status(path: str) -> tuple[int, ...] | None:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return found.st_mtime_ns, found.st_ctime_ns, found.st_size, found.st_ino, found.st_dev
