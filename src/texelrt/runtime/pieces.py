"""Runs a plan whose inputs or outputs were cut into pieces, as if they were whole."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from texelrt.backends.base import Data, Executable
from texelrt.plan.plan import Plan
from texelrt.primitives.tensor import Tensor


class InPieces:
    """An output in pieces is joined on the host, since no binding could hold it."""

    def __init__(self, inner: Executable, plan: Plan, outputs: Sequence[Tensor]) -> None:
        self._inner, self._cuts, self._outputs = inner, plan.cuts, list(outputs)
        self._windows = [plan.cuts.windows.get(tensor, []) for tensor in plan.inputs]

    def run(
        self, symbols: Sequence[int], feeds: Sequence[Data], resident: Sequence[bool]
    ) -> list[Data]:
        stay = [
            stays and leaf is output
            for output, stays in zip(self._outputs, resident, strict=True)
            for leaf in self._cuts.leaves(output)
        ]
        results = iter(self._inner.run(symbols, self._cut(feeds), stay))
        return [self._joined(output, results) for output in self._outputs]

    def profile(self, symbols: Sequence[int], feeds: Sequence[Data]) -> list[float]:
        return self._inner.profile(symbols, self._cut(feeds))

    def close(self) -> None:
        self._inner.close()

    def _cut(self, feeds: Sequence[Data]) -> list[Data]:
        parts = []
        for feed, keys in zip(feeds, self._windows, strict=True):
            for key in keys:
                feed = (feed if isinstance(feed, np.ndarray) else feed.numpy())[key]
            parts.append(feed)
        return parts

    def _joined(self, tensor: Tensor, results: Iterator[Data]) -> Any:
        pieces = self._cuts.pieces.get(tensor)
        if pieces is None:
            return next(results)
        return np.concatenate([self._joined(part, results) for part in pieces.parts], pieces.axis)
