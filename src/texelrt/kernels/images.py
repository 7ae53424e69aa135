"""Tensors in 3D images, with four neighbours along the width, height or channels in a texel.

Which of the three is packed is a specialization constant of each image. So the code here computes
all three answers and selects, one module serves every layout, and the driver drops the other two.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from texelrt.kernels import scalars
from texelrt.kernels.context import ShaderContext
from texelrt.kernels.emit import Emitter
from texelrt.kernels.halves import LARGE_RESULT, to_halves, watch
from texelrt.kernels.kernel import Capabilities, Kernel
from texelrt.kernels.scalars import Scalar
from texelrt.kernels.storage import Position
from texelrt.primitives.tensor import Tensor
from texelrt.shader.ir import Memory, Value
from texelrt.sizes.index import Index
from texelrt.sizes.size import Dim, ceil_div, product

PACKED_DIMS = ("width", "height", "channels")
MOST_RANK = 4
_WORKGROUP = 128

Item = TypeVar("Item")


def inward(items: Sequence[Item], missing: Item) -> list[Item]:
    """What belongs to a tensor's axes, as width, height, channels and batch."""
    return [*reversed(items), *[missing] * (MOST_RANK - len(items))]


def extents(shape: Sequence[Dim], packed: int) -> tuple[Dim, Dim, Dim]:
    """The texels along x, y and z. The batches are stacked along z."""
    sizes = inward(shape, 1)
    sizes[packed] = ceil_div(sizes[packed], 4)
    return sizes[0], sizes[1], sizes[2] * sizes[3]


@dataclass(frozen=True)
class ImageTexels:
    """A texel holds four unsigned integers: words, or the bits of halves."""

    bits: int
    packed: int  # a position in PACKED_DIMS

    def bytes(self, tensor: Tensor) -> Dim:
        return product(extents(tensor.shape, self.packed)) * (self.bits // 2)

    def load(
        self,
        context: ShaderContext,
        tensor: Tensor,
        lanes: Sequence[Position],
        masks: Sequence[Value],
    ) -> list[Scalar]:
        image, b = _Image(context, tensor, writable=False), context.b
        words = {at: image.word(at) for at in dict.fromkeys(map(tuple, lanes))}
        return [
            b.unpack_half(word)[0] if self.bits == 16 else scalars.from_words([word], tensor.type)
            for word in (words[tuple(position)] for position in lanes)
        ]

    def store(
        self,
        context: ShaderContext,
        tensor: Tensor,
        lanes: Sequence[Position],
        values: Sequence[Scalar],
    ) -> None:
        raise AssertionError("an image is written a whole texel at a time, by `schedule`")

    def encode(self, context: ShaderContext, value: Scalar) -> Value:
        if self.bits == 16:
            return to_halves(context, [value])[0]
        return scalars.to_words(value)[0]


class _Image:
    """A tensor's image in one shader. Its limits come from the host, so they follow a resize."""

    def __init__(self, context: ShaderContext, tensor: Tensor, writable: bool) -> None:
        self._context, self._b, self._shape = context, context.b, tensor.shape
        if tensor not in context.memories:
            memory = context.memories[tensor] = context.b.texture(writable, dimensions=3)
            memory.bits, memory.packed = tensor.storage.bits, tensor.storage.packed
        self.memory: Memory = context.memories[tensor]
        packed = context.b.pure("packed_dim", "i32", data=self.memory)
        self.is_packed = [packed.eq(dim) for dim in range(3)]
        self.sizes = inward(tensor.shape, 1)
        self.limits = [
            self._either(dim, context.size(ceil_div(size, 4)), context.size(size))
            for dim, size in enumerate(self.sizes[:3])
        ]

    def _either(self, dim: int, if_packed: Value, otherwise: Value) -> Value:
        return self._b.select(self.is_packed[dim], if_packed, otherwise)

    def _by_layout(self, values: Sequence[Value]) -> Value:
        return self._either(0, values[0], self._either(1, values[1], values[2]))

    def count(self) -> Value:
        counts = (product(extents(self._shape, packed)) for packed in range(3))
        return self._by_layout(list(map(self._context.size, counts)))

    def word(self, position: Position) -> Value:
        b, index, at = self._b, self._context.index, inward(position, Index.of(0))
        x, y, z = (self._either(d, index(at[d] // 4), index(at[d])) for d in range(3))
        # A masked lane may be out of range, and Vulkan does not promise to forgive that.
        x, y, z, batch = (
            b.apply("min", value.bitcast("u32"), (limit - 1).bitcast("u32")).bitcast("i32")
            for value, limit in zip(
                (x, y, z, index(at[3])),
                (*self.limits, self._context.size(self.sizes[3])),
                strict=True,
            )
        )
        texel = b.fetch(self.memory, x, y, batch * self.limits[2] + z)
        lane = self._by_layout([index(at[dim] % 4) for dim in range(3)])
        low, high = (b.select((lane & 1).eq(0), texel[i], texel[i + 1]) for i in (0, 2))
        return b.select(lane < 2, low, high)

    def element(self, dim: int, coordinate: Value, lane: int) -> Value:
        """Where a texel's lane is along a dimension. The padding repeats the last element."""
        inside = self._b.apply(
            "min", coordinate * 4 + lane, self._context.size(self.sizes[dim] - 1)
        )
        return self._either(dim, inside, coordinate)


def schedule(kernel: Kernel, capabilities: Capabilities) -> ShaderContext:
    """One invocation for each texel of the result, whose axes are the kernel's variables."""
    context, out = ShaderContext(capabilities, _WORKGROUP), kernel.out
    b, image = context.b, _Image(context, out, writable=True)
    group = context.launch(ceil_div(product(extents(out.shape, out.storage.packed)), _WORKGROUP))
    item = group * _WORKGROUP + context.index(context.thread())
    with b.when(item < image.count()):
        width, height, channels = image.limits
        x, y, z = item % width, item // width % height, item // width // height
        variables = [index.atom for index in inward(kernel.position, Index.of(0))]
        lanes = []
        for lane in range(4):
            at = [image.element(dim, value, lane) for dim, value in enumerate((x, y, z % channels))]
            places = zip(variables, [*at, z // channels], strict=True)
            held = {atom: context.hold(value, atom.extent) for atom, value in places if atom}
            lanes.append({variable: held[variable] for variable in kernel.variables})
        values = Emitter(context, lanes)(kernel.value)
        if kernel.watched:
            watch(context, values, LARGE_RESULT)
        words = [out.storage.encode(context, value) for value in values]
        b.effect("store_texel", "void", (x, y, z, b.vector(words)), image.memory)
    return context
