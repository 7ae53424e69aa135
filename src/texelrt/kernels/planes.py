"""A long product in fragment shaders that have four render targets.

A fragment that sums one texel fetches two texels for every eight multiplications. Here it sums a
texel in each quarter of the result, and so fetches half as many. Each quarter goes to a texture of
its own, a plane, from which a second pass takes the sums for the rest of the kernel.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TypeAlias

from texelrt.kernels import grids
from texelrt.kernels.context import ShaderContext
from texelrt.kernels.kernel import Kernel
from texelrt.kernels.rows import statistics
from texelrt.kernels.texels import Texels
from texelrt.primitives import expr as ex
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Map, Tensor
from texelrt.primitives.types import FLOAT32
from texelrt.primitives.walk import nodes
from texelrt.shader.ir import Value
from texelrt.sizes.index import Index, Var
from texelrt.sizes.size import ceil_div, hint

Block: TypeAlias = tuple[Index, ...]  # a texel's place along each stored axis

QUARTERS = tuple(itertools.product((0, 1), repeat=2))
_LEAST_TERMS = 24  # with fewer, the second pass costs what the first saves
_LEAST_RESULTS = 2**12  # with fewer, a quarter of the fragments would leave a GPU idle


def textures(out: Tensor, edges: grids.Edges) -> list[Tensor]:
    """A plane for each of `QUARTERS`."""
    axes = out.storage.axes
    shape = tuple(2 * ceil_div(n, 4) if at in axes[-2:] else n for at, n in enumerate(out.shape))
    rows = grids.choose_rows([shape[axis] for axis in axes], True, edges)
    nothing = Map(tuple(map(Var, shape)), (ex.const(0, "f32"),))
    planes = [Tensor(shape, FLOAT32, nothing) for _ in QUARTERS]
    for plane in planes:
        plane.storage = Texels(FLOAT32, axes, True, rows)
    return planes


def blocks(plane: Tensor, block: Block) -> list[Block]:
    """The result's texels that the planes hold at this place. Some may lie past its edge."""
    (*outer, down, across), (*_, height, width) = block, plane.storage.texels(plane.shape)
    return [(*outer, down + i * height, across + j * width) for i, j in QUARTERS]


def read(context: ShaderContext, planes: Sequence[Tensor], block: Block) -> list[Value]:
    """The sums of one of the result's texels. Neighbours mostly take the same branch."""
    b, storage = context.b, planes[0].storage
    *outer, down, across = block
    sides, inner = [], []
    for at, half in zip((down, across), storage.texels(planes[0].shape)[-2:], strict=True):
        first = context.below(at, half)
        place = b.select(first, context.index(at), context.index(at - half))
        sides.append((first, ~first))
        inner.append(context.hold(place, half) * 2)
    lanes = []
    for i, j in QUARTERS:
        at_axis = dict(zip(storage.axes, (*outer, inner[0] + i, inner[1] + j), strict=True))
        lanes.append([at_axis.get(axis, Index.of(0)) for axis in range(planes[0].rank)])
    sums = [b.variable(b.const(0, "f32")) for _ in lanes]
    for plane, (i, j) in zip(planes, QUARTERS, strict=True):
        with b.when(sides[0][i] & sides[1][j]):
            values = storage.load(context, plane, lanes, [b.const(True, "bool")] * len(lanes))
            for variable, value in zip(sums, values, strict=True):
                variable.set(value)
    return [variable.get() for variable in sums]


def shared_sum(kernel: Kernel) -> Expr | None:
    """The kernel's one loop, if a texel's rows share one of its factors and its columns the other.

    Sizes that may change add no guard, since a wrong guess costs only some time.
    """
    storage, exprs = kernel.out.storage, nodes([kernel.value])
    loops = [expr for expr in exprs if expr.binds]
    if len(loops) != 1 or statistics(kernel) != loops or not storage.packed:
        return None
    (total,), packed = loops, [kernel.position[axis] for axis in storage.axes[-2:]]
    if (total.data, total.type) != ("add", "f32") or total.args[0].op != "mul":
        return None
    if len(packed) < 2 or any(expr.op == "require" for expr in exprs):
        return None
    if not all(map(_is_long_axis, packed)) or hint(kernel.size) < _LEAST_RESULTS:
        return None
    if math.prod(hint(variable.extent) for variable in total.binds) < _LEAST_TERMS:
        return None
    moves = {tuple(at.atom in factor.free for at in packed) for factor in total.args[0].args}
    return total if moves == {(True, False), (False, True)} else None


def _is_long_axis(index: Index) -> bool:
    return isinstance(index.atom, Var) and hint(index.atom.extent) > 2
