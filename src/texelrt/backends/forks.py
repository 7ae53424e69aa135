"""A forked child has the drivers' state but not their threads, so any call to them may hang."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

from texelrt.errors import DeviceError

inherited = False  # whether this process was forked after a driver was loaded
_loaded = False
_holders: WeakKeyDictionary[Any, Callable[[Any], None]] = WeakKeyDictionary()


def refuse() -> NoReturn:
    raise DeviceError(
        "this process was forked after a GPU driver was loaded, and cannot use it; "
        'start workers with multiprocessing.get_context("spawn")'
    )


def before_using_a_driver() -> None:
    global _loaded
    if inherited:
        refuse()
    _loaded = True


def on_fork(holder: Any, disown: Callable[[Any], None]) -> None:
    """Calls `disown(holder)` in a child, which spares the holder a test in every call."""
    _holders[holder] = disown


def renew_lock(holder: Any, name: str) -> None:
    """A child gets a new lock of this name, since it lacks the thread that may hold the old."""
    on_fork(holder, lambda found: setattr(found, name, threading.RLock()))


def not_in_a_child(release: Callable[..., object]) -> Callable[..., object]:
    """`release` as a finalizer, which does nothing in any process but this one.

    `inherited` cannot tell: a child drops what its lost threads held before it calls any handler of
    forks, and the last finalizers run when a module's names are gone.
    """
    process, owner = os.getpid, os.getpid()
    return lambda *args: process() == owner and release(*args)


class Refusal:
    """Stands in for a lock, which a thread that the child lacks may hold."""

    def __enter__(self) -> NoReturn:
        refuse()

    def __exit__(self, *exception: object) -> None:
        pass


def _skip_exit_handlers() -> None:
    """NVIDIA's would crash the child and take down the parent's device.

    glibc calls the newest handler first, with the exit status, after Python has finished.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc._exit, None)


def _in_child() -> None:
    global inherited
    inherited = _loaded
    if inherited:
        _skip_exit_handlers()
    for holder, disown in list(_holders.items()):
        disown(holder)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
