"""Runs a network over ids, and keeps what its cache holds."""

from __future__ import annotations

import bisect
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from texelrt import flags
from texelrt.backends import forks
from texelrt.diagnose.profile import Profile
from texelrt.errors import DeviceError, ModelError
from texelrt.language import families
from texelrt.language.checkpoint import Checkpoint
from texelrt.language.config import Config
from texelrt.language.families.network import Network
from texelrt.language.layers import Cache
from texelrt.language.parts import Parts, renamed
from texelrt.language.sampling import Sampler, choose
from texelrt.primitives.types import Array
from texelrt.runtime.session import chosen_device, is_half
from texelrt.tensors.jit import jit
from texelrt.tensors.state import State
from texelrt.tensors.tensor import Tensor

_MOST_TOKENS = 512  # in one run, which bounds the working memory
_MOST_LOGITS = 2**25  # likewise


class Decoder:
    def __init__(self, checkpoint: Checkpoint, context: int | None, **options: Any) -> None:
        family = families.find(checkpoint.settings.get("model_type"))
        weights = checkpoint.weights
        weights = weights if checkpoint.is_gguf else renamed(weights, family.names)
        self.config = Config(
            {**family.defaults, **checkpoint.settings}, checkpoint.is_gguf, context
        )
        narrow = any(weight.kind != "F32" for weight in weights.values())
        self.precision: str = options.setdefault("precision", "f16" if narrow else "f32")
        wanted = options.get("backend", "auto"), options.get("device"), options.get("strict", False)
        self.device = chosen_device(*wanted, flags.among(options))
        self.weight_bytes = sum(weight.data.nbytes for weight in weights.values())
        parts = Parts(self.config, weights)
        self._check_room()
        network = family(parts)
        parts.check_all_used()
        self.vocabulary = network.vocabulary
        self._caches: list[Cache] = []
        options |= {"backend": self.device.backend, "device": self.device.index}
        self.step = jit(_step(network, self._caches), **options)
        self._held: list[int] = []  # the ids whose keys and values the caches hold
        self._starts: list[int] = []  # of the runs that wrote them
        self._reader: object = None  # the list that `_held` was last a beginning of
        self.reused = 0  # how many ids of the last prompt were held already
        self._running = False
        self._lock = threading.RLock()
        forks.renew_lock(self, "_lock")

    @property
    def cache_bytes(self) -> int:
        c, size = self.config, 2 if is_half(self.precision) else 4
        return 2 * c.layers * c.shared_heads * c.context * c.head * size

    def _check_room(self) -> None:
        needed, room = self.weight_bytes + self.cache_bytes, self.device.memory
        if room and needed > room:
            raise DeviceError(
                f"the model needs {needed / 2**20:,.0f} MiB ({self.weight_bytes / 2**20:,.0f} of "
                f"weights, and {self.cache_bytes / 2**20:,.0f} for a context of "
                f"{self.config.context:,}), but {self.device.name} has {room / 2**20:,.0f}; use a "
                "smaller file or a shorter context"
            )

    def tokens(self, prompt: Sequence[int], sampler: Sampler) -> Iterator[int]:
        """Yields ids until the context is full. Each after the first is one submit."""
        ids = list(prompt)
        while len(ids) <= self.config.context:
            with self._lock:
                self._recover()
                if self._reader is not ids:
                    self.reused = self._reusable(ids, sampler.repeatable)
                    self._keep(self.reused)
                choice = sampler.arguments(ids)
                while len(self._held) < len(ids):
                    token = self._run(ids[len(self._held) :][:_MOST_TOKENS], choice)
                self._reader = ids
            if token < 0:
                raise ModelError("the model's logits are not numbers; its file may be damaged")
            ids.append(int(token))
            yield ids[-1]

    def logits(self, ids: Sequence[int]) -> Array:
        result = np.empty((len(ids), self.vocabulary), np.float32)
        most = max(1, min(_MOST_TOKENS, _MOST_LOGITS // self.vocabulary))
        with self._lock:
            self._recover()
            self._keep(0)
            for at in range(0, len(ids), most):
                result[at : at + most] = self._run(ids[at : at + most], None)
        return result

    def profile(self, depth: int, count: int) -> Profile:
        """Times the kernels for `count` ids, after so many of whatever the cache holds."""
        with self._lock:
            self._keep(0)
            return self.step.profile(np.zeros(count, np.int32), depth, Sampler().arguments([]))

    def forget(self, but: int) -> None:
        """Empties the cache after its first ids."""
        with self._lock:
            self._keep(but)

    def close(self) -> None:
        self.step.close()
        self._caches.clear()

    def _reusable(self, ids: list[int], repeatable: bool) -> int:
        """The last id is always run, for its logits."""
        pairs = enumerate(zip(self._held, ids[:-1], strict=False))
        same = next((at for at, (a, b) in pairs if a != b), min(len(self._held), len(ids) - 1))
        if not repeatable or same == len(self._held):
            return same
        # A part of a run would be rounded otherwise than the whole was, and might choose otherwise.
        return self._starts[bisect.bisect_right(self._starts, same) - 1]

    def _recover(self) -> None:
        """An exception, such as Ctrl-C's, may have left the caches half written."""
        if self._running:
            self._keep(0)
            for cache in self._caches:
                cache.keys.reset()
                cache.values.reset()
            self._running = False

    def _keep(self, count: int) -> None:
        self._reader = None
        del self._held[count:], self._starts[bisect.bisect_left(self._starts, count) :]

    def _run(self, ids: Sequence[int], choice: tuple[Any, ...] | None) -> Array:
        if not self._caches:
            c, dtype = self.config, np.float16 if is_half(self.precision) else np.float32
            shape = 1, c.shared_heads, c.context, c.head
            self._caches += [
                Cache(State(shape, dtype), State(shape, dtype)) for _ in range(c.layers)
            ]
        at, self._running = len(self._held), True
        result: Array = self.step.numpy(np.array(ids, np.int32), at, choice)
        self._starts.append(at)
        self._held += ids
        self._running = False
        return result


def _step(network: Network, caches: list[Cache]) -> Callable[..., Tensor]:
    def step(ids: Tensor, at: int, choice: tuple[Any, ...] | None) -> Tensor:
        """The token after `ids`, or with no choice the logits of all."""
        if ids.shape[0] == 1:  # a trace of its own, in which products take vectors
            ids = ids.reshape(1)
        states = network.states(ids, caches, at)
        if choice is None:
            return network.logits(states)
        return choose(network.logits(states[-1:])[0], *choice)

    return step
