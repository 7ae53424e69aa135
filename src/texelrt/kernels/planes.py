"""A long product in fragment shaders that have four render targets.

A fragment that sums one texel fetches two texels for every eight multiplications. Here it sums a
block of two texels by two, and so fetches half as many. Each texel of the block goes to a texture
of its own, a plane, and a second pass picks its sums from those.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

from texelrt.kernels import grids
from texelrt.kernels.kernel import Kernel
from texelrt.kernels.rows import statistics
from texelrt.kernels.texels import Texels
from texelrt.primitives import expr as ex
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Map, Tensor
from texelrt.primitives.types import FLOAT32
from texelrt.primitives.walk import Rewriter, nodes
from texelrt.sizes.index import Index, Var
from texelrt.sizes.size import ceil_div, hint

CORNERS = tuple(itertools.product((0, 1), repeat=2))  # of each plane's texel in a block
_LEAST_TERMS = 24  # with fewer, the second pass costs what the first saves
_LEAST_RESULTS = 2**12  # with fewer, a quarter of the fragments would leave a GPU idle


@dataclass(frozen=True)
class Planes:
    total: Expr
    tensors: tuple[Tensor, ...]  # one for each of `CORNERS`
    epilogue: Kernel

    @staticmethod
    def of(kernel: Kernel, edges: grids.Edges) -> Planes | None:
        total = _shared_sum(kernel)
        if total is None:
            return None
        out, packed = kernel.out, kernel.out.storage.axes[-2:]
        shape = tuple(2 * ceil_div(n, 4) if at in packed else n for at, n in enumerate(out.shape))
        rows = grids.choose_rows([shape[axis] for axis in out.storage.axes], True, edges)
        tensors = []
        for _ in CORNERS:
            tensors.append(
                Tensor(shape, FLOAT32, Map(tuple(map(Var, shape)), (ex.const(0, "f32"),)))
            )
            tensors[-1].storage = Texels(FLOAT32, out.storage.axes, True, rows)
        place = [
            at // 4 * 2 + at % 2 if axis in packed else at
            for axis, at in enumerate(kernel.position)
        ]
        upper, left = (ex.less(kernel.position[axis] // 2 % 2, 1) for axis in packed)
        a, b, c, d = (tensor[place] for tensor in tensors)
        picked = ex.select(upper, ex.select(left, a, b), ex.select(left, c, d))
        value = Rewriter(replace={total: picked}.get)(kernel.value)
        return Planes(total, tuple(tensors), replace(kernel, value=value))


def _shared_sum(kernel: Kernel) -> Expr | None:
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
