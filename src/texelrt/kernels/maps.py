"""The schedule for any kernel whose invocations need not cooperate."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from texelrt.kernels.context import ShaderContext
from texelrt.kernels.emit import Emitter, lane_at
from texelrt.kernels.kernel import Capabilities, Kernel, address, is_contiguous
from texelrt.primitives.expr import Expr
from texelrt.primitives.walk import largest_load, nodes
from texelrt.sizes.index import Index, Var, unflatten
from texelrt.sizes.size import Dim, Size, ceil_div, is_multiple, product, same

_WORKGROUP = 128


def lanes_in(extent: Dim, most: int) -> int:
    """The widest vector that divides `extent`."""
    return next(n for n in (8, 4, 2, 1) if n <= most and is_multiple(extent, n))


def widest(kernel: Kernel) -> int:
    """Enough lanes for 16-byte accesses."""
    return 8 if any(t.storage.bits <= 16 for t in [kernel.out, *kernel.reads]) else 4


def schedule(kernel: Kernel, capabilities: Capabilities, literal_sizes: bool) -> ShaderContext:
    context = ShaderContext(capabilities, _WORKGROUP)
    if _is_dense(kernel):
        _dense(context, kernel, literal_sizes)
    else:
        _general(context, kernel, _tile(kernel))
    return context


def in_tiles(kernel: Kernel, capabilities: Capabilities, widths: dict[Var, int]) -> ShaderContext:
    """For the tiles of `sharing`, whose loops are written out for a whole row of a window."""
    context = ShaderContext(capabilities, _WORKGROUP)
    context.unrolled_terms = max(context.unrolled_terms, 12 * math.prod(widths.values()))
    _general(context, kernel, dict.fromkeys(kernel.variables, 1) | widths, transposes=False)
    return context


def _is_dense(kernel: Kernel) -> bool:
    """Whether every access is to the same place in its tensor, whatever the shape."""
    place = address(kernel.out, kernel.position)
    return same(kernel.size, kernel.out.size) and all(
        address(expr.data, expr.indices) == place if expr.op == "load" else _is_plain(expr)
        for expr in nodes([kernel.value])
    )


def _is_plain(expr: Expr) -> bool:
    return not any(index.terms for index in expr.indices) and expr.op not in ("require", "masked")


def _item(context: ShaderContext, count: Dim) -> tuple[Index, Index]:
    """This invocation's number, twice: as known to be below `count`, and for testing that."""
    group = context.launch(ceil_div(count, _WORKGROUP))
    value = group * _WORKGROUP + context.index(context.thread())
    return context.hold(value, count), context.hold(value, count + _WORKGROUP)


def _dense(context: ShaderContext, kernel: Kernel, literal_sizes: bool) -> None:
    """One shader for all shapes: the last vector runs into the padding that buffers have."""
    tensors = [kernel.out, *kernel.reads]
    width = min(128 // tensor.storage.bits for tensor in tensors)
    count = ceil_div(kernel.out.size, width)
    item, unbounded = _item(context, count)
    bound = context.size(count) if literal_sizes else context.uniform(count)
    with context.b.when(context.index(unbounded) < bound):
        lanes = [lane_at(kernel.variables, item * width + lane) for lane in range(width)]
        emitter = Emitter(context, lanes)
        values = emitter(kernel.value)
        if kernel.watched and not is_multiple(kernel.out.size, width):
            # The padding holds anything, which must not be taken for an overflow.
            real = (
                context.index(item * width + at) < context.size(kernel.out.size)
                for at in range(width)
            )
            values = [
                context.b.select(*lane, 0.0)
                for lane in zip(real, emitter.floats(kernel.value), strict=True)
            ]
        emitter.store(kernel, values)


def _general(
    context: ShaderContext, kernel: Kernel, widths: dict[Var, int], transposes: bool = True
) -> None:
    counts = [ceil_div(variable.extent, widths[variable]) for variable in kernel.variables]
    item, unbounded = _item(context, product(counts))
    with context.b.when(context.below(unbounded, product(counts))):
        firsts = _deal(item, counts, [*widths.values()]) if transposes else unflatten(item, counts)
        choices = [
            _spread(context, variable, first, count, widths[variable])
            for variable, first, count in zip(kernel.variables, firsts, counts, strict=True)
        ]
        lanes = [dict(zip(kernel.variables, at, strict=True)) for at in itertools.product(*choices)]
        emitter = Emitter(context, lanes)
        if all(is_multiple(variable.extent, width) for variable, width in widths.items()):
            emitter.store(kernel)
            return
        for step, (lane, value) in enumerate(zip(lanes, emitter(kernel.value), strict=True)):
            last = kernel.variables[-1]
            with context.b.when(context.below(item % counts[-1] + counts[-1] * step, last.extent)):
                Emitter(context, [lane]).store(kernel, [value])


def _deal(item: Index, counts: list[Dim], widths: list[int]) -> Sequence[Index]:
    """An invocation's place on each axis. In a transpose, a workgroup takes a square patch."""
    wide = [axis for axis, width in enumerate(widths) if width > 1]
    if len(wide) < 2:
        return unflatten(item, counts)
    across, last = wide
    down, along = lanes_in(counts[across], 8), lanes_in(counts[last], 8)
    twice = lanes_in(counts[last] // along, 2)
    patches = list(counts)
    patches[across], patches[last] = counts[across] // down, counts[last] // (along * twice)
    *places, half, row, column = unflatten(item, [*patches, twice, down, along])
    places[across] = places[across] * down + row
    places[last] = (places[last] * twice + half) * along + column
    return places


def _spread(
    context: ShaderContext, variable: Var, first: Index, count: Dim, width: int
) -> list[Index]:
    if is_multiple(variable.extent, width):
        return [first * width + lane for lane in range(width)]
    # Lanes far apart, so that neighbouring invocations touch neighbouring elements.
    return [context.clamped(first + count * lane, variable.extent) for lane in range(width)]


def _tile(kernel: Kernel) -> dict[Var, int]:
    """How many elements an invocation takes along each variable."""
    widths = dict.fromkeys(kernel.variables, 1)
    if not kernel.variables:
        return widths
    last = kernel.variables[-1]
    exprs = nodes([kernel.value])
    loops = any(expr.binds for expr in exprs)
    widths[last] = lanes_in(last.extent, 4 if loops or len(exprs) > 200 else widest(kernel))
    if widths[last] == 1:
        # With no guard on the extent, the lanes still share the work of finding their row.
        widths[last] = 4 if isinstance(last.extent, Size) and not loops else 1
        return widths
    largest = largest_load([kernel.value])
    if largest is not None and not loops and not is_contiguous(largest, last):
        for variable in kernel.variables[:-1]:
            if is_contiguous(largest, variable):  # a transpose: read and write whole sectors
                widths[variable] = lanes_in(variable.extent, 8)
                break
    return widths
