"""The target for fragment shaders: each invocation computes one texel of one texture."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from texelrt.kernels import grids, loops, planes
from texelrt.kernels.context import ShaderContext
from texelrt.kernels.emit import Emitter
from texelrt.kernels.kernel import Capabilities, Dispatch, Kernel, axes_in_memory
from texelrt.kernels.texels import Texels
from texelrt.primitives import types
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Attention, Contraction, Known, Tensor
from texelrt.primitives.types import DType
from texelrt.primitives.walk import nodes
from texelrt.shader.ir import Value
from texelrt.sizes.index import unflatten
from texelrt.sizes.size import hint, product, same


class FragmentTarget:
    cooperates = False

    def __init__(
        self, capabilities: Capabilities, pack: bool, edges: grids.Edges, four_targets: bool = False
    ) -> None:
        self.capabilities, self.pack, self.edges = capabilities, pack, edges
        self.four_targets = four_targets  # whether a pass may draw into so many textures

    def has_schedule(self, tensor: Tensor, source: Contraction | Attention) -> bool:
        return False

    def store_given(self, tensor: Tensor, half: bool) -> None:
        if isinstance(tensor.source, Known):
            tensor.order = _weight_order(tensor, tensor.source)
        self._store(tensor, types.FLOAT16 if half else tensor.dtype)

    def store_result(self, kernel: Kernel, half: bool) -> None:
        out = kernel.out
        for part in kernel.fused:
            alike = part.rank == out.rank and all(map(same, part.shape, out.shape))
            if isinstance(part.source, Contraction) and part.order and alike:
                out.order = part.order  # in which the lanes of a texel share their factors
        self._store(out, types.FLOAT16 if half else types.NUMPY[out.type])

    def _store(self, tensor: Tensor, dtype: DType) -> None:
        packed = self.pack and types.bits(dtype) <= 32  # four of anything wider overflow a texel
        # An axis of 1 in a packed block would waste half of it, so those go outermost.
        order = sorted(axes_in_memory(tensor), key=lambda axis: not same(tensor.shape[axis], 1))
        axes = tuple(order[at] for at in grids.kept_axes([tensor.shape[a] for a in order], packed))
        rows = grids.choose_rows([tensor.shape[axis] for axis in axes], packed, self.edges)
        tensor.storage = Texels(dtype, axes, packed, rows)

    def schedule(self, kernel: Kernel, words: str) -> list[Dispatch]:
        has_room = len(kernel.reads) + len(planes.QUARTERS) < self.capabilities.bindings
        if self.four_targets and has_room and (total := planes.shared_sum(kernel)) is not None:
            return self._in_planes(kernel, total, words)
        kernel = replace(kernel, value=loops.in_fours(kernel.value))
        messages = dict.fromkeys(e.data for e in nodes([kernel.value]) if e.op == "require")
        checks = [self._pass(kernel, f"{words}_check", message) for message in messages]
        return [*checks, self._pass(kernel, words, None)]

    def _in_planes(self, kernel: Kernel, total: Expr, words: str) -> list[Dispatch]:
        textures = planes.textures(kernel.out, self.edges)
        first, second = _Pass(self.capabilities, None), _Pass(self.capabilities, None)
        first.unrolled_terms *= 2
        block, exists = _own_texel(first, textures)
        with first.b.when(exists):
            blocks = planes.blocks(textures[0], block)
            texels = [_texel_emitter(first, kernel, each, may_lack=True) for each in blocks]
            lanes = [lane for texel in texels for lane in texel.lanes]
            masks = [mask for texel in texels for mask in texel.masks]
            sums = Emitter(first, lanes, masks)(loops.in_fours(total))
            for at, plane in enumerate(textures):
                plane.storage.store(first, plane, (), sums[4 * at : 4 * at + 4])
        block, exists = _own_texel(second, [kernel.out])
        with second.b.when(exists):
            emitter = _texel_emitter(second, kernel, block)
            emitter.values[total] = planes.read(second, textures, block)
            emitter.store(kernel)
        return [first.finish(f"{words}_planes"), second.finish(words)]

    def _pass(self, kernel: Kernel, words: str, message: str | None) -> Dispatch:
        """With a message, a pass that draws only the texels where that `require` fails."""
        context = _Pass(self.capabilities, message)
        b = context.b
        block, exists = _own_texel(context, [kernel.out])
        with b.when(exists):
            emitter = _texel_emitter(context, kernel, block)
            if message is None:
                emitter.store(kernel)
            else:
                emitter(kernel.value)
        if context.failed:
            with b.when(~context.failed.get()):
                b.effect("discard", "void")
        return replace(context.finish(words), errors=[message] if message else [])


class _Pass(ShaderContext):
    """A fragment cannot write a status word, but a device can tell whether any was drawn."""

    def __init__(self, capabilities: Capabilities, message: str | None) -> None:
        super().__init__(capabilities, 1)
        self._message = message
        self.failed = self.b.variable(self.b.const(False, "bool")) if message else None

    def fail_if(self, condition: Value, message: str) -> None:
        if self.failed and message == self._message:
            self.failed.set(self.failed.get() | condition)


def _weight_order(tensor: Tensor, source: Known) -> tuple[int, ...]:
    if tensor.order is None:
        return tuple(np.argsort(-np.abs(source.array.strides), kind="stable").tolist())
    # A filter's texel should span its inputs and its outputs, and not the taps between them.
    *outer, last = tensor.order
    second = max(reversed(outer), key=lambda axis: hint(tensor.shape[axis]), default=None)
    return (*sorted(outer, key=lambda axis: axis == second), last)


def _own_texel(context: ShaderContext, targets: Sequence[Tensor]) -> tuple[planes.Block, Value]:
    """This fragment's texel in targets of one shape, and whether they reach that far."""
    for out in targets:  # which are always the first bindings
        context.texture(out, writable=True)
    b, texels = context.b, out.storage.texels(out.shape)
    width, height = context.grid = out.storage.grid(out.shape)
    x = context.hold(b.builtin("fragment_x"), width)
    y = context.hold(b.builtin("fragment_y"), height)
    if out.storage.rows == "last":
        return (*unflatten(y, texels[:-1]), *unflatten(x, texels[-1:])), b.const(True, "bool")
    return unflatten(y * width + x, texels), context.below(y * width + x, product(texels))


def _texel_emitter(
    context: ShaderContext, kernel: Kernel, block: planes.Block, may_lack: bool = False
) -> Emitter:
    """A lane for each element of the texel. Those past an odd edge are masked.

    With `may_lack`, the whole texel may lie past an edge.
    """
    storage, always = kernel.out.storage, context.b.const(True, "bool")
    choices = []
    for place, (axis, at) in enumerate(zip(storage.axes, block, strict=True)):
        choices.append([(at, always)])
        if storage.packed and place >= len(block) - 2:
            second = context.below(at * 2 + 1, kernel.out.shape[axis])
            first = context.below(at * 2, kernel.out.shape[axis]) if may_lack else always
            choices[-1] = [(at * 2, first), (at * 2 + 1, second)]
    lanes, masks = [], []
    for choice in itertools.product(*choices):
        at_axis = {axis: index for axis, (index, _) in zip(storage.axes, choice, strict=True)}
        lanes.append({v: at_axis[a] for a in at_axis for v in kernel.position[a].free})
        masks.append(always)
        for _, inside in choice:
            masks[-1] &= inside
    return Emitter(context, lanes, masks)
