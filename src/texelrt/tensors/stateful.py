"""What a `State` holds, and how a jitted call uses it. The public class is built on this."""

from __future__ import annotations

import threading
from typing import Any, Self

import numpy as np

from texelrt.backends import HOST, forks
from texelrt.backends.base import Device, Engine
from texelrt.errors import InputError, TexelError
from texelrt.primitives.types import DType
from texelrt.tensors.held import Placement

_locks: dict[Device, threading.RLock] = {}


def lock_of(device: Device) -> threading.RLock:
    """Calls that use states take turns on a device, so each sees the whole of another's writes."""
    return _locks.get(device) or _locks.setdefault(device, threading.RLock())


forks.on_fork(lock_of, lambda _: _locks.clear())


class Writing:
    """A run that writes states in place. Until it has `ended`, they may hold anything."""

    __slots__ = ("ended",)

    def __init__(self, ended: bool = False) -> None:
        self.ended = ended


class Stateful:
    __slots__ = ("__weakref__", "_data", "_kind", "_place", "_trace", "_writing")

    def __init__(self, shape: tuple[int, ...], dtype: DType) -> None:
        self._kind = shape, dtype
        self._trace: Any = None  # in which this one stands for an argument
        self._clear()

    def _clear(self) -> None:
        shape, dtype = self._kind
        self._data: Any = np.broadcast_to(np.zeros((), dtype), shape)
        self._place: Placement | None = None
        self._writing = Writing(ended=True)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._kind[0]

    @property
    def dtype(self) -> DType:
        return self._kind[1]

    @property
    def device(self) -> Device:
        """Where it is now. It moves to the device of the function that uses it."""
        return self._place.device if self._place else HOST

    def _stand_in(self, trace: Any) -> Self:
        other = object.__new__(type(self))
        Stateful.__init__(other, *self._kind)
        other._trace = trace
        return other

    def _check(self) -> None:
        if self._trace:
            raise InputError("this state stood for an argument while texelrt.jit traced a function")
        if not self._writing.ended:
            raise TexelError(
                "an exception cut short a run that was writing this state, so its contents are "
                "unknown; call its reset(), or assign all of it outside jit with state[...] = x"
            )

    def _moved(self, place: Placement, engine: Engine | None) -> Any:
        """Its data, in memory that `engine` can write."""
        self._check()
        data, old = self._data, self._place
        if old and old.key != place.key and not isinstance(data, np.ndarray):
            data = data.numpy()
        self._data, self._place = self._owned(data, engine), place
        return self._data

    def _owned(self, data: Any, engine: Engine | None) -> Any:
        if engine and 0 not in self.shape and not engine.arrays.owns(data):
            return engine.arrays.own(data)
        return data
