"""How much work kernels do, so that no dispatch or submit outlasts a driver's patience."""

from __future__ import annotations

from collections.abc import Sequence

from texelrt.errors import UnsupportedError
from texelrt.kernels.kernel import Capabilities, Dispatch, Kernel
from texelrt.primitives.tensor import Attention
from texelrt.primitives.walk import nodes
from texelrt.shader.ir import Value
from texelrt.sizes.size import Dim, product

# Operations for each slow core: half a second of a GPU that does 100 GFLOP/s on twelve.
DISPATCH_WORK = 2**32
_PER_ELEMENT = 32  # what moving an element costs, in operations
_MOST_PASSES = 65535


def flops(kernel: Kernel) -> Dim:
    """Of its products and reductions, with a multiply-add as two."""
    core = kernel.core
    if isinstance(core, Attention):
        scores = product(v.extent for v in (*core.variables[:-1], core.loops[0]))
        return 2 * scores * (core.variables[-1].extent + core.loops[1].extent)
    if core:
        return 2 * product(v.extent for v in (*core.variables, *core.loops))
    rows = product(v.extent for v in kernel.variables if v not in kernel.columns)
    loops = [expr for expr in nodes([kernel.value]) if expr.op == "reduce"]
    return rows * sum(
        product(v.extent for v in loop.binds) * (1 + (loop.args[0].op == "mul")) for loop in loops
    )


def work(kernel: Kernel) -> Dim:
    """A rough cost. A reduction outside a tiled product waits for memory at each term."""
    operations = flops(kernel) * (1 if kernel.core else 4)
    if kernel.core and kernel.core.halves:
        operations //= 4  # matrix units
    return operations + kernel.size * _PER_ELEMENT


def dispatch_budget(capabilities: Capabilities) -> int:
    return DISPATCH_WORK * capabilities.strength


def check_passes(dispatch: Dispatch) -> None:
    """Refuses a shader whose loops Mesa's software drivers would silently end early."""
    if _passes(dispatch.shader.body, dispatch.uniforms) > _MOST_PASSES:
        raise UnsupportedError(
            f"the kernel {dispatch.shader.words} loops more than {_MOST_PASSES:,} times, which a "
            "software driver cannot do; use smaller inputs, a GPU or the host back end"
        )


def _passes(body: Sequence[Value], uniforms: Sequence[Dim]) -> Dim:
    total: Dim = 0
    for value in body:
        if value.body is not None:
            inner = _passes(value.body, uniforms)
            total += _count(value, uniforms) * (1 + inner) if value.op == "loop" else inner
    return total


def _count(loop: Value, uniforms: Sequence[Dim]) -> Dim:
    """A loop whose length comes from data counts once: outlining bounds those."""
    _, stop, step = loop.args
    if stop.op not in ("const", "uniform") or step.op != "const":
        return 1
    count: Dim = (stop.data if stop.op == "const" else uniforms[stop.data]) // step.data
    return count
