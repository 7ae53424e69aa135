"""The epilogue of a product whose columns come in pairs, as a gate and its value do.

Of each four neighbouring sums, the last two are the partners of the first two.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from texelrt.kernels.emit import Emitter
from texelrt.kernels.kernel import RESULT, Kernel
from texelrt.primitives import expr as ex
from texelrt.shader.ir import Value

PARTNER = ex.given("partner", "f32")
_T = TypeVar("_T")


def stored(kernel: Kernel, columns: Sequence[_T]) -> Sequence[_T]:
    """Those of a run of columns that have a result."""
    return [x for at, x in enumerate(columns) if at % 4 < 2] if kernel.gated else columns


def give(emitter: Emitter, kernel: Kernel, sums: Sequence[Value]) -> None:
    """Hands a run of sums to the emitter of its stored columns."""
    emitter.values[RESULT] = stored(kernel, sums)
    if kernel.gated:
        emitter.values[PARTNER] = stored(kernel, sums[2:])
