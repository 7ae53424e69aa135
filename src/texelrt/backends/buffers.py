"""What the back ends that keep tensors in buffers share: packing, and a plan's numbers."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from texelrt.backends import workers
from texelrt.errors import InputError, UnsupportedError
from texelrt.kernels.storage import Linear
from texelrt.plan.flat import FlatPlan, Launch, Slot
from texelrt.plan.folding import array_key
from texelrt.plan.memory import aligned, grown
from texelrt.primitives import types
from texelrt.primitives.types import Array, DType

_PIECE = 2**19  # elements that one thread packs at a time
# Waking a thread takes as long as copying half a megabyte, and four of them fill the bus.
_SHARED_COPY_BYTES = 2**21
_MOST_COPIERS = min(4, os.cpu_count() or 1)
# For an input whose size varies. A mask grows with each token, and a move needs a new recording.
_LEAST_INPUT_BYTES = 2**15
Piece = tuple[int, Array, DType]  # an offset in bytes, values, and the type to write them as


def weight_key(tensor: Slot) -> Hashable:
    """Equal for a constant that two plans store alike."""
    assert tensor.array is not None
    if isinstance(tensor.storage, Linear):  # a tied embedding and its transpose are the same bytes
        return array_key(tensor.array.transpose(tensor.order)), tensor.storage
    return array_key(tensor.array), tensor.order, tensor.storage


def weight_bytes(tensor: Slot) -> int:
    return int(tensor.storage.bytes(tensor.array))  # which asks only for a shape and a size


def write_array(into: Array, array: Array, dtype: DType) -> None:
    """Writes `array` in row-major order, as `dtype`, at the start of some bytes."""
    bits = types.bits(dtype)
    if (
        array.nbytes >= _SHARED_COPY_BYTES
        and bits >= 8
        and array.dtype == dtype
        and array.flags.c_contiguous
    ):
        _copy_in_threads(into, array.reshape(-1).view(np.uint8))
        return
    if bits >= 8 and array.dtype == dtype and array.ndim > 1 and array.strides[-1] * 8 == bits:
        # As one item each, short runs are copied several times as fast.
        array = array.view(f"V{array.shape[-1] * array.itemsize}") if array.size else array
        dtype = array.dtype
    if bits >= 8:
        np.copyto(np.ndarray(array.shape, dtype, into), array, casting="unsafe")
        return
    codes = np.zeros(-(-array.size * bits // 8) * 8 // bits, np.uint8)
    codes[: array.size] = array.reshape(-1).view(np.uint8) & (2**bits - 1)
    packed = codes[:: 8 // bits].copy()
    for at in range(1, 8 // bits):
        packed |= codes[at :: 8 // bits] << (at * bits)
    into[: packed.size] = packed


def _copy_in_threads(into: Array, data: Array, copiers: int = 0) -> None:
    """One core cannot fill the bus."""
    copiers = copiers or min(_MOST_COPIERS, 2 * data.size // _SHARED_COPY_BYTES)
    step = aligned(-(-data.size // copiers))
    pieces = (slice(at, min(at + step, data.size)) for at in range(0, data.size, step))
    workers.share(lambda piece: np.copyto(into[piece], data[piece], "unsafe"), pieces, copiers)


def read_array(view: Array, dtype: DType) -> Array:
    """A copy, as `dtype`, of a row-major array in a device's memory."""
    if view.nbytes < _SHARED_COPY_BYTES:
        return view.astype(dtype)
    result = np.empty(view.shape, dtype)
    into, data = result.reshape(-1), view.reshape(-1)
    if view.dtype == dtype:
        _copy_in_threads(into.view(np.uint8), data.view(np.uint8))
    else:  # NumPy takes ten times as long to round to halves as to copy
        _copy_in_threads(into, data, _MOST_COPIERS)
    return result


def is_small(array: Array) -> bool:
    """Whether one plain assignment is the best way to copy it."""
    return array.nbytes < _SHARED_COPY_BYTES // 2 and types.bits(array.dtype) >= 8


def weight_pieces(tensor: Slot, offset: int = 0) -> list[Piece]:
    """A constant in the layout that the planner chose. Each piece starts at a whole word."""
    assert tensor.array is not None
    storage = tensor.storage
    array, dtype = storage.arranged(tensor.array.transpose(tensor.order)), storage.dtype
    if array.size <= _PIECE or types.bits(dtype) < 8:
        return [(offset, array, dtype)]
    row = array[0].size * dtype.itemsize
    least = 4 // math.gcd(row, 4)
    step = max(1, _PIECE // array[0].size // least) * least
    return [(offset + at * row, array[at : at + step], dtype) for at in range(0, len(array), step)]


def write_pieces(
    into: Array, pieces: Sequence[Piece], meanwhile: Callable[[], None] | None = None
) -> None:
    def write(piece: Piece) -> None:
        write_array(into[piece[0] :], *piece[1:])

    workers.share(write, pieces, min(8, os.cpu_count() or 1), meanwhile)


class Numbers(NamedTuple):
    """What one shape makes of a plan."""

    parameters: Array  # int32: the uniform blocks and the grids
    sizes: list[int]  # in bytes; `Parameters.size_of` says which is whose
    shapes: list[tuple[int, ...]]  # of the outputs
    stored: int  # the bytes that the kernels write
    grids: bytes  # equal for shapes whose steps all have the same grids


class Parameters:
    """Lays out a plan's uniform blocks and grids in one buffer, and computes them for a shape."""

    def __init__(self, plan: FlatPlan, tensors: Sequence[Slot], binding_bytes: int) -> None:
        self._binding_bytes = binding_bytes
        self._dims: dict[int, int] = {}
        self._slots: list[int] = []
        self._starts: dict[tuple[int, ...], int] = {}
        self.uniforms = [self._block(step.uniforms or [plan.one], aligned) for step in plan.steps]
        self.grids = [self._block([*step.grid, plan.one], int) for step in plan.steps]
        self._of_grids = np.unique([self._positions(step.grid) for step in plan.steps])
        self.bytes, self._narrow = aligned(4 * len(self._slots)), len(self._dims)
        sizes: dict[int, int] = {}  # layers repeat, so few are distinct
        self.size_of = {t: sizes.setdefault(t.bytes, len(sizes)) for t in tensors}
        varying = {t.bytes for t in plan.inputs if plan.sizes.literal(t.bytes) is None}
        self._least = [_LEAST_INPUT_BYTES * (size in varying) for size in sizes]
        self._shapes = [self._positions(tensor.shape) for tensor in plan.outputs]
        self._evaluate = plan.sizes.function([*self._dims, *sizes, plan.stored])
        self._take = np.array(self._slots)

    def _positions(self, dims: Sequence[int]) -> tuple[int, ...]:
        return tuple(self._dims.setdefault(dim, len(self._dims)) for dim in dims)

    def _block(self, dims: Sequence[int], align: Callable[[int], int]) -> int:
        """The offset of these values. Steps with the same ones share them."""
        positions = self._positions(dims)
        if positions not in self._starts:
            self._starts[positions] = align(4 * len(self._slots))
            self._slots += [positions[0]] * (self._starts[positions] // 4 - len(self._slots))
            self._slots += positions
        return self._starts[positions]

    def evaluate(self, symbols: Sequence[int]) -> Numbers:
        values = self._evaluate(symbols)
        narrow, sizes = values[: self._narrow], values[len(self._dims) : -1]
        if max(sizes) > self._binding_bytes:
            raise UnsupportedError(
                f"a tensor needs {max(sizes):,} bytes; "
                f"the device binds at most {self._binding_bytes:,}"
            )
        if max(narrow) >= 2**31 or min(narrow) < -(2**31):
            raise InputError("a size of this run does not fit in 32 bits")
        shapes = [tuple([values[at] for at in shape]) for shape in self._shapes]
        words = np.array(narrow, np.int32)
        grids = words[self._of_grids].tobytes()
        return Numbers(words[self._take], sizes, shapes, values[-1], grids)

    def grown(self, room: Sequence[int], numbers: Numbers) -> list[int]:
        """The bytes to set aside for each size, so that these numbers fit too."""
        pairs = zip(room, map(max, numbers.sizes, self._least), strict=True)
        return [min(self._binding_bytes, grown(*pair)) for pair in pairs]


def fixed_grid(plan: FlatPlan, step: Launch) -> tuple[int, int] | None:
    x, y = map(plan.sizes.literal, step.grid)
    return None if x is None or y is None else (x, y)
