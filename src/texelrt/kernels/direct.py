"""Small kernels where compiling counts, as in a browser: no shared memory, and no barrier.

In a product, an invocation takes four rows by four columns, and reads straight from the buffers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from texelrt.kernels import gates
from texelrt.kernels.context import ShaderContext
from texelrt.kernels.emit import Emitter, Lane
from texelrt.kernels.kernel import Capabilities, Kernel
from texelrt.kernels.maps import lanes_in
from texelrt.kernels.products import Product
from texelrt.kernels.vectors import Dots
from texelrt.primitives import expr as ex
from texelrt.primitives.tensor import Attention, Primitive
from texelrt.primitives.walk import nodes
from texelrt.shader.ir import Value
from texelrt.sizes.index import Index, unflatten
from texelrt.sizes.size import ceil_div, hint

_EDGE = 4  # of an invocation's block
_WORKGROUP = 64
_MOST_TERMS = 64


def suits(source: Primitive, capabilities: Capabilities) -> bool:
    """With no guard: a wrong guess costs some time, and a guard would cost a plan."""
    # Attention has a loop over the keys' channels, and a variable for the values'.
    loops = source.loops[:1] if isinstance(source, Attention) else source.loops
    work = math.prod(hint(variable.extent) for variable in (*source.variables, *loops))
    return work < capabilities.direct_work


def is_brief(kernel: Kernel, capabilities: Capabilities) -> bool:
    """Whether it has only a few short sums, for which invocations need share nothing."""
    if kernel.columns or hint(kernel.size) * _MOST_TERMS >= capabilities.direct_work:
        return False
    lengths = (math.prod(v.extent for v in x.binds) for x in nodes([kernel.value]) if x.binds)
    return all(isinstance(length, int) and length <= _MOST_TERMS for length in lengths)


def is_small_matrix(sums: Dots, capabilities: Capabilities) -> bool:
    """A product with a vector is bound by memory, so each of its terms counts for many."""
    return hint(sums.rows.extent) * sums.depth * _MOST_TERMS < capabilities.direct_work


def schedule(kernel: Kernel, product: Product, capabilities: Capabilities) -> ShaderContext:
    context = ShaderContext(capabilities, _WORKGROUP)
    context.unrolled_terms = _EDGE**3
    blocks = [ceil_div(axis.extent, _EDGE) for axis in (product.rows, product.columns)]
    # A workgroup takes a patch of blocks, so that its invocations share what the cache holds.
    across = min(8, 1 << (hint(blocks[1]) - 1).bit_length())
    patch = [_WORKGROUP // across, across]
    counts = [product.batch.extent, *map(ceil_div, blocks, patch)]
    with context.workgroups(counts[0] * counts[1] * counts[2]) as group:
        batch, *corner = unflatten(group, counts)
        mine = unflatten(context.thread(), patch)
        down, right = (at * edge + me for at, edge, me in zip(corner, patch, mine, strict=True))
        with context.b.when(context.below(down, blocks[0]) & context.below(right, blocks[1])):
            down, right = map(context.hold, map(context.index, (down, right)), blocks)
            _block(context, kernel, product, product.batch.at(batch), down * _EDGE, right * _EDGE)
    return context


def _block(
    context: ShaderContext, kernel: Kernel, product: Product, outer: Lane, top: Index, left: Index
) -> None:
    b, height = context.b, product.rows.extent

    def row_at(row: Index) -> Lane:
        return {**outer, **product.rows.at(context.clamped(row, height))}

    pieces = _pieces(context, product, left)
    rows = [row_at(top + at) for at in range(_EDGE)]
    lanes = [{**row, **column} for row in rows for columns, _ in pieces for column in columns]
    total = ex.reduce_over("add", product.depth.variables, product.a * product.b)
    sums = Emitter(context, lanes).floats(total)
    # A loop over the rows needs only one copy of the epilogue.
    with b.loop(b.apply("min", context.size(height) - context.index(top), _EDGE)) as counter:
        row = row_at(context.hold(context.index(top) + counter, height))
        results = iter([_chosen(context, counter, sums[at::_EDGE]) for at in range(_EDGE)])
        for columns, real in pieces:
            emitter = Emitter(context, [{**row, **x} for x in gates.stored(kernel, columns)])
            gates.give(emitter, kernel, [next(results) for _ in columns])
            with b.when(real):
                emitter.store(kernel)


def _pieces(
    context: ShaderContext, product: Product, left: Index
) -> list[tuple[Sequence[Lane], Value]]:
    """A block's columns in runs that one access stores, and whether each is before the end."""
    width = lanes_in(product.columns.extent, _EDGE)
    count = product.columns.extent // width
    places = [(left + first) // width for first in range(0, _EDGE, width)]
    return [
        (product.columns.run(context.clamped(at, count) * width, width), context.below(at, count))
        for at in places
    ]


def _chosen(context: ShaderContext, which: Value, values: Sequence[Value]) -> Value:
    chosen = values[0]
    for at, value in enumerate(values[1:], 1):
        chosen = context.b.select(which.eq(at), value, chosen)
    return chosen
