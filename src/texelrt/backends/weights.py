"""A session's constants, and their way to the device."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import Generic, Literal, NamedTuple

from texelrt.backends import workers
from texelrt.backends.buffers import Piece, weight_bytes, weight_key, weight_pieces, write_pieces
from texelrt.backends.faults import explained
from texelrt.backends.memory import Buffer
from texelrt.errors import DeviceError, UnsupportedError
from texelrt.plan.flat import FlatPlan, Slot
from texelrt.plan.memory import Place, block_sizes, side_by_side
from texelrt.primitives.types import Array

_WEIGHT_BLOCK = 2**26
# About what is staged at once. Such memory is slow to allocate, so a small model takes less.
_LEAST_WINDOW, _MOST_WINDOW = 2**23, 2**26


class _Window(NamedTuple):
    """A part of a block. Its pieces count their offsets from its start."""

    block: int
    start: int
    size: int
    pieces: list[Piece]


def _windows(places: dict[Slot, Place], totals: Sequence[int]) -> Iterator[_Window]:
    span = min(_MOST_WINDOW, max(_LEAST_WINDOW, sum(totals) // 8))
    for block, total in enumerate(totals):
        mine = sorted(
            (p.offset, at, t) for at, (t, p) in enumerate(places.items()) if p.block == block
        )
        pieces = [piece for offset, _, tensor in mine for piece in weight_pieces(tensor, offset)]
        groups = [list(group) for _, group in itertools.groupby(pieces, lambda x: x[0] // span)]
        edges = itertools.pairwise([*(group[0][0] for group in groups), total])
        for (start, end), group in zip(edges, groups, strict=True):
            yield _Window(block, start, end - start, [(x[0] - start, *x[1:]) for x in group])


class Weights(Generic[Buffer]):
    """Constants are packed and uploaded once, however many plans use them."""

    def __init__(
        self,
        allocate: Callable[[int, Literal["device", "staging"]], Buffer],
        copy: Callable[[Sequence[tuple[Buffer, int, Buffer, int, int]]], None],
        binding_bytes: int,
    ) -> None:
        self._allocate, self._copy, self._binding_bytes = allocate, copy, binding_bytes
        self._blocks: list[Buffer] = []
        self._ranges: dict[Hashable, tuple[tuple[Buffer, int, int], Array | None]] = {}

    def upload(self, tensors: Sequence[Slot]) -> None:
        """Uploads those that are new. What is done stays done, if an exception ends it early."""
        new = {key: t for t in tensors if (key := weight_key(t)) not in self._ranges}
        held = len(self._blocks)
        try:
            if new:
                self._upload(new)
        except DeviceError as error:
            self._ranges = {key: kept for key, kept in self._ranges.items() if key not in new}
            while len(self._blocks) > held:
                self._blocks.pop().free()
            total = sum(weight_bytes(tensor) for tensor in new.values())
            raise explained(error, f"the weights need {total:,} bytes") from None
        finally:
            self._drop_unused()

    def places(self, tensors: Sequence[Slot]) -> dict[Slot, tuple[Buffer, int, int]]:
        return {tensor: self._ranges[weight_key(tensor)][0] for tensor in tensors}

    def _upload(self, new: dict[Hashable, Slot]) -> None:
        sizes = list(map(weight_bytes, new.values()))
        if max(sizes) > (limit := self._binding_bytes):
            raise UnsupportedError(
                f"a weight needs {max(sizes):,} bytes; the device binds at most {limit:,}"
            )
        places = dict(zip(new, side_by_side(sizes, _WEIGHT_BLOCK), strict=True))
        totals = block_sizes(places.values())
        windows = list(_windows({new[key]: place for key, place in places.items()}, totals))
        first = len(self._blocks)
        for turn in range(min(2, len(windows))):
            self._blocks.append(self._allocate(max(x.size for x in windows[turn::2]), "staging"))
        stagings = self._blocks[first:]

        def send(window: _Window, staging: Buffer) -> None:
            total = totals[window.block]
            if not window.start:
                self._blocks.append(self._allocate(total, "device"))
            block = self._blocks[-1]
            self._copy([(staging, 0, block, window.start, window.size)])
            if window.start + window.size == total:
                self._ranges |= {
                    key: ((block, place.offset, place.size), new[key].array)
                    for key, place in places.items()
                    if place.block == window.block
                }

        # While threads fill one staging buffer, this one sends the other.
        sending: Callable[[], None] | None = None
        for window, staging in zip(windows, itertools.cycle(stagings)):
            write_pieces(staging.bytes, window.pieces, sending)
            sending = partial(send, window, staging)
        assert sending
        sending()

    def trim(self, plans: Iterable[FlatPlan]) -> None:
        """A block goes when none of these plans has a constant in it."""
        used = {self._ranges[weight_key(t)][0][0] for plan in plans for t in plan.constants}
        self._ranges = {key: kept for key, kept in self._ranges.items() if kept[0][0] in used}
        self._drop_unused()

    def _drop_unused(self) -> None:
        """Frees the staging buffers, and any block that was never filled."""
        workers.settle()
        used = {block for (block, _, _), _ in self._ranges.values()}
        for block in set(self._blocks) - used:
            self._blocks.remove(block)
            block.free()

    def free(self) -> None:
        self._ranges.clear()
        while self._blocks:
            self._blocks.pop().free()
