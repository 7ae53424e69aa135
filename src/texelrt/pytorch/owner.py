"""What the graphs of one `accelerate`, or of one set of options, have in common."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from texelrt import backends, ledger
from texelrt import flags as flag_table
from texelrt.backends import forks
from texelrt.cache import DiskCache
from texelrt.errors import DeviceError, TexelError, UnsupportedError
from texelrt.pytorch.counting import Counts
from texelrt.pytorch.store import Store
from texelrt.runtime.session import chosen_device, is_half
from texelrt.tensors.held import Placement


class _Running(threading.local):
    part = ""  # the module that this thread is in
    runs = 0  # of graphs, wherever they ran
    learns = False  # whether that module was left to PyTorch for its gradients


class Owner:
    """Dynamo keeps it for ever, so the weights keep their store alive, and it does not."""

    def __init__(
        self,
        whole: bool,
        /,
        backend: str = "auto",
        device: int | str | None = None,
        precision: str = "f32",
        strict: bool = False,
        **flags: object,
    ) -> None:
        self.whole = whole  # whether all its graphs are of one model
        self.strict, self._wanted = strict, (backend, device)
        self._flags, self._half = flag_table.resolve(**flags), is_half(precision)
        self.settings = backend, device, self._half, strict, self._flags
        self.cache, self.running = DiskCache(self._flags.cache_dir), _Running()
        self.lock = threading.RLock()  # for exporting and binding
        forks.renew_lock(self, "lock")
        self.exports = self.uploaded_bytes = 0
        self._runs: dict[bool, Counter[str]] = {True: Counter(), False: Counter()}
        self._entries: dict[tuple[str, str], ledger.Entry] = {}
        self._told: set[str] = set()
        self._stores: weakref.WeakSet[Store] = weakref.WeakSet()
        self._by_weight = WeakIdKeyDictionary()
        self._weightless: Store | None = None

    @cached_property
    def place(self) -> Placement:
        backend, wanted = self._wanted
        if backend == "auto" and backends.choose_device(backend, wanted) is backends.HOST:
            raise DeviceError("there is no GPU; `texelrt devices` says why")
        device = chosen_device(backend, wanted, self.strict, self._flags)
        return Placement(device, self._flags, strict=self.strict)

    def store_for(self, weights: Sequence[Any]) -> Store:
        """One that has some of these already, if nothing in it has changed."""
        if not weights:
            self._weightless = self._weightless or self._open()
            return self._weightless
        held = filter(None, map(self._by_weight.get, weights))
        store = next(iter(self._stores) if self.whole else held, None)
        if store is None or not store.is_current():
            if store:
                self._stores.discard(store)
                store.close()
            self._stores.add(store := self._open())
        for weight in weights:
            self._by_weight[weight] = store
        return store

    def _open(self) -> Store:
        return Store(self.place.device, self._flags, self._half, self.strict)

    def count(self, part: str, reason: str = "") -> None:
        """A run on the device, or for a reason in PyTorch."""
        self.running.runs += 1
        self._runs[not reason][part] += 1
        if ledger.folder:
            if (part, reason) not in self._entries:
                device = None if reason else self.place.device
                where = f"{device.name} ({device.backend})" if device else "PyTorch"
                self._entries[part, reason] = ledger.Entry(part, where, reason)
            self._entries[part, reason].count_run()

    def allow(self, what: str, reason: str) -> None:
        """Lets something run in PyTorch, and says so once for each reason."""
        if self.strict:
            raise UnsupportedError(f"{what} would run in PyTorch, which strict forbids: {reason}")
        if reason not in self._told:
            warnings.warn(f"{what} runs in PyTorch, not on texelrt: {reason}", stacklevel=2)
            self._told.add(reason)

    def counts(self) -> Counts:
        weights = sum(sum(store.weight_bytes.values()) for store in list(self._stores))
        on_gpu, in_pytorch = self._runs[True].copy(), self._runs[False].copy()
        return Counts(on_gpu, in_pytorch, self.exports, self.uploaded_bytes, weights)


def reason_of(error: Exception) -> str:
    return str(error) if isinstance(error, TexelError) else f"texelrt failed with {error!r}"
