"""Finds reductions whose neighbouring results read the same elements, as a window's do.

One invocation then takes several of those results, and loads each element once.
"""

from __future__ import annotations

from texelrt.kernels.kernel import Capabilities, Kernel, is_contiguous
from texelrt.primitives.expr import Expr
from texelrt.primitives.walk import largest_load, nodes
from texelrt.sizes.index import Var
from texelrt.sizes.size import hint, is_multiple, product

_MOST_TERMS = 1024
_LARGE_WINDOW = 25
# The results that an invocation may take in a row, and the registers that they need.
_REGISTERS = {7: 160, 5: 160, 4: 160, 3: 160, 2: 96}
_BUSY = 512  # invocations for each core


def widths(kernel: Kernel, capabilities: Capabilities) -> dict[Var, int] | None:
    """How many results an invocation takes along the last two variables."""
    loops = [expr for expr in nodes([kernel.value]) if expr.binds]
    if kernel.columns or len(kernel.variables) < 2 or len(loops) != 1 or loops[0].op != "reduce":
        return None
    (loop,), (beside, last) = loops, kernel.variables[-2:]
    terms = product(variable.extent for variable in loop.binds)
    load = largest_load([loop])
    if not isinstance(terms, int) or terms > _MOST_TERMS or not isinstance(beside.extent, int):
        return None
    if load is None or not is_contiguous(load, last) or not is_multiple(last.extent, 4):
        return None
    if not _slides(load, beside, loop.binds[-1]):
        return None
    counts = [n for n, needs in _REGISTERS.items() if capabilities.registers >= needs]
    most = hint(kernel.size) // (4 * _BUSY * capabilities.parallelism)
    count = next((n for n in counts if n <= most and beside.extent % n == 0), 1)
    return {beside: count, last: 4} if count > 1 or terms >= _LARGE_WINDOW else None


def _slides(load: Expr, place: Var, tap: Var) -> bool:
    is_short = isinstance(tap.extent, int) and tap.extent <= 12
    return is_short and any({place, tap} <= index.terms.keys() for index in load.indices)
