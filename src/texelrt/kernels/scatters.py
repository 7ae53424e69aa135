"""The schedule for `sorting.last_places`: each index marks its own place with an atomic maximum.

The greatest mark stays whatever order they come in, so the result is the same on every run.
"""

from __future__ import annotations

from texelrt.kernels import maps
from texelrt.kernels.context import ShaderContext
from texelrt.kernels.emit import Emitter
from texelrt.kernels.kernel import Capabilities, Dispatch, Kernel
from texelrt.kernels.storage import Linear
from texelrt.primitives import expr as ex
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Map, Tensor
from texelrt.primitives.types import INT32
from texelrt.sizes.index import Index
from texelrt.sizes.size import ceil_div

_WORKGROUP = 128


def _sought(kernel: Kernel) -> Expr | None:
    """The number at each step, if the kernel finds the last step whose number is its own index."""
    value = kernel.value
    if value.op != "fold" or kernel.out.rank != 1 or len(kernel.variables) != 1:
        return None
    (step,), test = value.binds, value.args[2].args[:1]
    if not test or test[0].op != "eq" or test[0].args[0].type != "i32":
        return None
    number = test[0].args[0]

    def body(carry: Expr) -> Expr:
        return ex.select(number.eq(kernel.position[0]), Index.of(step), carry)

    wanted = ex.index_value(step.extent), ex.const(-1, "i32"), body(ex.given("carry", "i32", step))
    return (
        number if value.type == "i32" and value.args == wanted and number.free <= {step} else None
    )


def suits(kernel: Kernel) -> bool:
    return _sought(kernel) is not None


def schedule(kernel: Kernel, capabilities: Capabilities, words: str) -> list[Dispatch]:
    """The marks are a buffer of their own, since the result may be stored in a texture."""
    variables, position, zero = kernel.variables, kernel.position, ex.const(0, "i32")
    marks = Tensor(kernel.out.shape, INT32, Map(variables, (zero,)))
    marks.storage = Linear(INT32)
    clear = Kernel(marks, variables, position, zero)
    copy = Kernel(kernel.out, variables, position, marks[position] - 1)
    return [
        maps.schedule(clear, capabilities, False).finish(f"{words}_clear"),
        _mark(kernel, marks, capabilities).finish(f"{words}_mark"),
        maps.schedule(copy, capabilities, False).finish(f"{words}_places"),
    ]


def _mark(kernel: Kernel, marks: Tensor, capabilities: Capabilities) -> ShaderContext:
    context = ShaderContext(capabilities, _WORKGROUP)
    (step,), number = kernel.value.binds, _sought(kernel)
    assert number is not None
    b, group = context.b, context.launch(ceil_div(step.extent, _WORKGROUP))
    item = group * _WORKGROUP + context.index(context.thread())
    with b.when(item < context.size(step.extent)):
        (place,) = Emitter(context, [{step: context.hold(item, step.extent)}]).floats(number)
        with b.when((place >= 0) & (place < context.size(marks.size))):
            memory = context.buffer(marks, writable=True)
            b.effect("atomic_max", "void", (place, (item + 1).bitcast("u32")), memory)
    return context
