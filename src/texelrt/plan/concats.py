"""Lets the producers of a concatenation's parts write them where they belong.

Fusion gives each part a kernel, and the whole a stand-in that only settles its layout. Once layouts
are chosen, the parts' kernels and their readers are pointed at the whole.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from texelrt.kernels import scatters
from texelrt.kernels.compute import ComputeTarget
from texelrt.kernels.kernel import Kernel, address, axes_in_memory, moving
from texelrt.kernels.storage import Linear
from texelrt.plan.drafts import cost_of
from texelrt.plan.outlining import bindings_of
from texelrt.primitives import compose, types
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Map, Primitive, Tensor
from texelrt.primitives.walk import reads
from texelrt.sizes.index import Index, Var
from texelrt.sizes.size import Dim, hint, same

_REACH = 12  # how many maps may stand between a product and a part
_VECTOR = 8  # elements


def parts_of(whole: Tensor) -> list[Tensor]:
    """Through concatenations along the same axis. The slices of a whole tensor count as that."""
    assert isinstance(whole.source, Map) and whole.source.joins
    axis = whole.source.joins[0]
    parts: list[Tensor] = []
    sliced, first, end = None, 0, Index.of(0)  # a run of slices from the start of a tensor
    for part in _leaves(whole, axis):
        source, start = _slice_of(part, axis) or (None, 0)
        if same(start, 0):
            sliced, first, end = source, len(parts), Index.of(0)
        parts.append(part)
        sliced = sliced if source is sliced and end == Index.of(start) else None
        end += part.shape[axis]
        if sliced and end == Index.of(sliced.shape[axis]):
            parts[first:], sliced = [sliced], None
    return parts


def _leaves(whole: Tensor, axis: int) -> Iterator[Tensor]:
    waiting = [whole]
    while waiting:
        source = (tensor := waiting.pop()).source
        if isinstance(source, Map) and source.joins and source.joins[0] == axis:
            waiting += reversed(source.joins[1])
        else:
            yield tensor


def _slice_of(part: Tensor, axis: int) -> tuple[Tensor, Dim] | None:
    source = part.source
    if not isinstance(source, Map) or source.value.op != "load":
        return None
    load, own = source.value, list(map(Index.of, source.variables))
    if load.data.rank != part.rank or load.data.dtype != part.dtype:
        return None
    start = load.indices[axis].constant
    is_whole = map(same, compose.resized(part.shape, axis, load.data.shape[axis]), load.data.shape)
    is_moved = [*load.indices] == compose.replaced(own, axis, own[axis] + start)
    return (load.data, start) if is_moved and all(is_whole) else None


def saves_a_copy(parts: Sequence[Tensor], constant: Container[Tensor], is_output: bool) -> bool:
    """Whether all but one of them need a kernel anyway. An output's layout is not free."""
    found = [None if part in constant else _producer(part) for part in parts]
    made = [tensor for tensor in found if tensor]
    is_turned = any(x.order not in (None, tuple(range(x.rank))) for x in made)
    return len(set(made)) >= max(1, len(parts) - 1) and not (is_output and is_turned)


def _producer(part: Tensor) -> Tensor | None:
    """The product or reduction that a part follows element for element."""
    layer = [part]
    for _ in range(_REACH):
        below: dict[Tensor, None] = {}
        for tensor in layer:
            source = tensor.source
            if not isinstance(source, Primitive):
                continue
            if not isinstance(source, Map) or cost_of(source.value).loops:
                return tensor
            below |= {x: None for x in reads(source.exprs) if same(x.size, part.size)}
        layer = list(below)
    return None


def stand_in(whole: Tensor, parts: Sequence[Tensor]) -> Expr:
    """A value from which the whole takes the layout of its largest computed part."""
    assert isinstance(whole.source, Map)
    part = max(parts, key=lambda x: (_producer(x) is not None, hint(x.size)))
    return compose.padded(part, list(map(Index.of, whole.source.variables)))


class _Place(NamedTuple):
    whole: Tensor
    axis: int
    start: Dim

    def of(self, indices: Sequence[Index]) -> tuple[Index, ...]:
        return tuple(at + self.start * (axis == self.axis) for axis, at in enumerate(indices))

    def kernel(self, kernel: Kernel, watched: bool) -> Kernel:
        return replace(kernel, out=self.whole, position=self.of(kernel.position), watched=watched)


def written_in_place(
    kernels: Sequence[Kernel], outputs: Container[Tensor], target: ComputeTarget
) -> list[Kernel]:
    if not any(kernel.joined for kernel in kernels):
        return list(kernels)
    joiner = _Joiner(kernels, outputs, target)
    for kernel in reversed(kernels):
        if kernel.joined:
            joiner.join(kernel)
    return [each for kernel in kernels for each in joiner.in_place_of(kernel)]


class _Joiner:
    def __init__(
        self, kernels: Sequence[Kernel], outputs: Container[Tensor], target: ComputeTarget
    ) -> None:
        self._outputs, self._target = outputs, target
        self._producers = {kernel.out: kernel for kernel in kernels}
        self._read = {x for kernel in kernels if not kernel.joined for x in kernel.reads}
        self._read.update(kernel.out for kernel in kernels if kernel.joined)
        joined = Counter(part for kernel in kernels for part in kernel.joined)
        self._read.update(part for part, count in joined.items() if count > 1)
        self._homes: dict[Tensor, _Place] = {}  # of those that have no memory of their own
        self._found: dict[Tensor, _Place] = {}  # where each part is first written, or copied
        self._moved: dict[Kernel, Kernel] = {}
        self._copies: dict[Tensor, list[Kernel]] = {}

    def join(self, kernel: Kernel) -> None:
        whole, source = kernel.out, kernel.out.source
        assert isinstance(source, Map) and source.joins
        axis = source.joins[0]
        if place := self._within_another(whole, axis, kernel.joined):
            self._homes[whole] = place
            return
        places = []
        start: Dim = 0
        for part in kernel.joined:
            places.append(_Place(whole, axis, start))
            start += part.shape[axis]
        pairs = zip(places, kernel.joined, strict=True)
        if whole.storage.bits == 16 and not all(
            self._target.writes_pairs(place.kernel(_copy(part, whole), False))
            for place, part in pairs
        ):
            whole.storage, kernel.watched = Linear(types.FLOAT32), False
        for place, part in zip(places, kernel.joined, strict=True):
            self._write(part, place, kernel.watched)

    def _within_another(self, whole: Tensor, axis: int, parts: Sequence[Tensor]) -> _Place | None:
        """In a dense block, each concatenation is the start of the next."""
        first = self._found.get(parts[0])
        if first is None or first.axis != axis or not self._can_live(whole, first):
            return None
        start = first.start
        for part in parts:
            place = self._found.get(part)
            if place is None or place.whole is not first.whole or not same(place.start, start):
                return None
            start += part.shape[axis]
        return first

    def _write(self, part: Tensor, place: _Place, watched: bool) -> None:
        producer = self._producers[part]
        moved = place.kernel(producer, watched)
        self._found.setdefault(part, place)
        if part not in self._homes and self._can_live(part, place) and self._can_write(moved):
            self._homes[part], self._moved[producer] = place, moved
        else:
            copy = place.kernel(_copy(part, place.whole), watched)
            self._copies.setdefault(part, []).append(copy)

    def _can_live(self, tensor: Tensor, place: _Place) -> bool:
        """Its readers must lose neither digits nor their wide loads."""
        whole = place.whole
        orders = (
            [axis for axis in axes_in_memory(x) if not same(tensor.shape[axis], 1)]
            for x in (tensor, whole)
        )
        if tensor in self._outputs or next(orders) != next(orders):
            return False
        if tensor not in self._read:
            return True
        at = [Index.of(Var(dim)) for dim in tensor.shape]
        gap = address(whole, place.of(at)) - address(tensor, at)
        is_wider = whole.storage.bits >= tensor.storage.bits
        is_rounded = whole in self._outputs and whole.storage.bits == 16  # where none would see it
        return is_wider and not is_rounded and gap.is_multiple(_VECTOR)

    def _can_write(self, kernel: Kernel) -> bool:
        if kernel.joined or (kernel.core is None and scatters.suits(kernel)):
            return False
        has_room = len(bindings_of(kernel.exprs) | {None}) < self._target.capabilities.bindings
        is_whole = kernel.out.storage.bits >= 32 or self._target.writes_pairs(kernel)
        return is_whole and (has_room or not kernel.watched)

    def in_place_of(self, kernel: Kernel) -> list[Kernel]:
        own = [] if kernel.joined else [self._moved.get(kernel, kernel)]
        kernels = *own, *self._copies.get(kernel.out, ())
        return [each.redirected(self._homes, self._at_home) for each in kernels]

    def _at_home(self, load: Expr) -> Expr:
        place = self._homes[load.data]
        return place.whole[place.of(load.indices)]


def _copy(part: Tensor, whole: Tensor) -> Kernel:
    variables = tuple(map(Var, part.shape))
    position = tuple(map(Index.of, variables))
    inward = moving([variables[axis] for axis in axes_in_memory(whole)])
    return Kernel(part, inward, position, part[position], fused={whole: False})
