"""Moves a plan's tensors into images, and adds the copies between buffers and images.

Weights, outputs and whatever does not fit an image stay in buffers. An invocation must write whole
texels, which a kernel that shares work among invocations cannot: its result is copied afterwards.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from texelrt.kernels import images, rows, scalars, scatters
from texelrt.kernels.compute import ComputeTarget
from texelrt.kernels.images import ImageTexels
from texelrt.kernels.kernel import Capabilities, Dispatch, Kernel, axes_in_memory, moving
from texelrt.primitives import types
from texelrt.primitives.tensor import Fed, Map, Tensor
from texelrt.sizes.index import Index, Var
from texelrt.sizes.size import same


class ImageTarget(ComputeTarget):
    """`packed` is the packed dimension of every image, or None to choose it for each."""

    def __init__(
        self, capabilities: Capabilities, literal_sizes: bool, packed: int | None, longest_edge: int
    ) -> None:
        super().__init__(capabilities, literal_sizes)
        self.packed, self.longest_edge = packed, longest_edge

    def schedule(self, kernel: Kernel, words: str) -> list[Dispatch]:
        if isinstance(kernel.out.storage, ImageTexels):
            return [images.schedule(kernel, self.capabilities).finish(f"{words}_texels")]
        return super().schedule(kernel, words)

    def with_images(self, kernels: Sequence[Kernel], outputs: Collection[Tensor]) -> list[Kernel]:
        read = dict.fromkeys(tensor for kernel in kernels for tensor in kernel.reads)
        result: list[Kernel] = []
        copies: dict[Tensor, Tensor] = {}

        def copy_to_image(tensor: Tensor) -> None:
            if tensor in read and (texels := self._texels(tensor)):
                result.append(_copy(tensor, texels))
                copies[tensor] = result[-1].out

        for tensor in read:
            if isinstance(tensor.source, Fed):
                copy_to_image(tensor)
        for kernel in kernels:
            result.append(_reading(kernel, copies))
            if kernel.out in outputs or not self._is_plain(kernel):
                copy_to_image(kernel.out)
            else:
                kernel.out.storage = self._texels(kernel.out) or kernel.out.storage
        return result

    def _is_plain(self, kernel: Kernel) -> bool:
        return not (kernel.core or scatters.suits(kernel) or rows.suits(kernel))

    def _texels(self, tensor: Tensor) -> ImageTexels | None:
        """Under guards, so that a shape that outgrows the limits gets another plan."""
        if tensor.rank > images.MOST_RANK or scalars.is_wide(tensor.type):
            return None
        bits = 16 if tensor.storage.dtype == types.FLOAT16 else 32
        for packed in _by_preference(tensor) if self.packed is None else [self.packed]:
            texels = ImageTexels(bits, packed)
            if all(edge <= self.longest_edge for edge in images.extents(tensor.shape, packed)):
                if texels.bytes(tensor) <= self.capabilities.binding_bytes:
                    return texels
        return None


def _by_preference(tensor: Tensor) -> list[int]:
    """Kernels were laid out to run along a tensor's innermost axis, so a texel should too."""
    axes = [axis for axis in reversed(axes_in_memory(tensor)) if not same(tensor.shape[axis], 1)]
    dims = [tensor.rank - 1 - axis for axis in axes]
    return [dim for dim in dict.fromkeys([*dims, 0, 1, 2]) if dim < 3]


def _copy(tensor: Tensor, texels: ImageTexels) -> Kernel:
    variables = tuple(map(Var, tensor.shape))
    position = tuple(map(Index.of, variables))
    out = Tensor(tensor.shape, tensor.dtype, Map(variables, (tensor[position],)))
    out.order, out.storage = tensor.order, texels
    return Kernel(out, moving(variables), position, tensor[position])


def _reading(kernel: Kernel, copies: dict[Tensor, Tensor]) -> Kernel:
    """The kernel, with its loads of each tensor turned to that tensor's copy."""
    return kernel.redirected(copies, lambda load: copies[load.data][load.indices])
