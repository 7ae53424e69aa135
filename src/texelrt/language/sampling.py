"""Chooses the next token on the device, so that only its id comes back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import texelrt.numpy as xp
from texelrt import functional as F
from texelrt.language.options import check_option
from texelrt.tensors.tensor import Tensor

RECENT = 64  # tokens that the penalty looks back on
_COLDEST = 1e-6


class Sampler:
    """Makes each token's arguments for `choose`. Numbers go as data, so they need no new plan."""

    def __init__(
        self,
        temperature: float = 0,
        top_k: int | None = 0,
        top_p: float = 1,
        min_p: float = 0,
        repeat_penalty: float = 1,
        seed: int | None = None,
    ) -> None:
        check_option("temperature", temperature, 0)
        check_option("top_k", top_k or 0, 0, whole=True)
        check_option("top_p", top_p, 0, 1)
        check_option("min_p", min_p, 0, 1)
        check_option("repeat_penalty", repeat_penalty, 0.01)
        check_option("seed", seed or 0, 0, whole=True)
        greedy = temperature < _COLDEST or top_k == 1 or top_p == 0
        self.repeatable = greedy or seed is not None
        self._numbers = temperature, top_p, min_p, repeat_penalty
        self._penalizes, self._random = repeat_penalty != 1, np.random.default_rng(seed)
        # How many of the likeliest must be put in order.
        self._sorted = 1 if greedy else min(int(top_k or 0), 2**30) or (2**30 if top_p < 1 else 0)

    def arguments(self, ids: Sequence[int]) -> tuple[Any, ...]:
        recent = None
        if self._penalizes:
            recent = np.full(RECENT, -1, np.int32)
            recent[: len(ids)] = ids[-RECENT:]
        elif self._sorted == 1:
            return 1, None, None
        draw = self._random.random(dtype=np.float32)
        return self._sorted, np.array([*self._numbers, draw], np.float32), recent


def choose(logits: Tensor, count: int, given: Any, recent: Tensor | None) -> Tensor:
    """In llama.cpp's order: the penalty, top-k, top-p, min-p, and then the temperature.

    It gives -1 if the logits are not numbers.
    """
    temperature, top_p, min_p, penalty, draw = (1,) * 5 if given is None else given
    (size,) = logits.shape
    if recent is not None:
        ids = xp.arange(size, dtype=xp.int32)
        seen = (ids[:, None] == recent.reshape(RECENT)).any(axis=1)
        logits = xp.where(seen, xp.where(logits > 0, logits / penalty, logits * penalty), logits)
    count = min(int(count), size)
    if count == 1:
        best = logits.argmax()
        return _checked(best, logits[best])
    places = None
    if count:
        logits, places = F.top_k(logits, [count])
    peak = logits[0] if count else logits.max()
    chances = xp.exp(logits - peak)
    kept = chances >= min_p
    if count:
        kept &= (chances.cumsum() - chances < top_p * chances.sum()) | (top_p >= 1)
    weights = xp.where(kept, xp.exp((logits - peak) / temperature), 0)
    sums = weights.cumsum()
    # Sums round, so the last may be less than the draw; the likeliest token then serves.
    chosen = xp.where((sums > draw * sums[-1]) & (weights > 0), 2, weights).argmax()
    return _checked(chosen if places is None else places[chosen], peak)


def _checked(token: Tensor, peak: Tensor) -> Tensor:
    return xp.where(abs(peak) < math.inf, token.astype(xp.int32), -1)
