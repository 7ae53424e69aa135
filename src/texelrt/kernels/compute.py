"""The target for compute shaders over buffers, which Vulkan and WebGPU share."""

from __future__ import annotations

import hashlib
import math
from copy import copy
from dataclasses import replace

import numpy as np

from texelrt.kernels import (
    direct,
    maps,
    products,
    rows,
    scatters,
    sharing,
    straight_tilings,
    tilings,
    vectors,
)
from texelrt.kernels.attention import blockings, streamed, tiled
from texelrt.kernels.kernel import Capabilities, Dispatch, Kernel, Probe, address, axes_in_memory
from texelrt.kernels.products import Product
from texelrt.kernels.storage import Linear, Paired
from texelrt.kernels.sums import Units
from texelrt.primitives import types
from texelrt.primitives.tensor import Attention, Contraction, Known, Primitive, Tensor
from texelrt.sizes.index import Index
from texelrt.sizes.size import hint, is_multiple

Choice = products.Tiling | blockings.Blocking | streamed.Streaming


class ComputeTarget:
    cooperates = True

    def __init__(self, capabilities: Capabilities, literal_sizes: bool) -> None:
        self.capabilities = capabilities
        self.literal_sizes = literal_sizes
        self.winners: dict[str, str] = {}  # what tuning chose, by `tuning_key`
        self.trial: int | None = None  # while tuning: which of its choices every kernel takes
        self.splits_sums = True  # whether a tile's workers may each take a part of the depth
        self.probe: Probe | None = None  # where the driver reports spills

    def with_registers(self, count: int) -> ComputeTarget:
        other = copy(self)
        other.capabilities = replace(self.capabilities, registers=count)
        return other

    def _units(self, core: Primitive) -> Units:
        return Units.best(self.capabilities, core.halves)

    def has_schedule(self, tensor: Tensor, source: Contraction | Attention) -> bool:
        if isinstance(source, Attention):
            return bool(self._for_attention(source))
        product = Product(source, [source.variables[axis] for axis in axes_in_memory(tensor)])
        # A product with a vector is a reduction: tiles would be mostly padding.
        sides = product.rows.extent, product.columns.extent
        work = hint(tensor.size * product.depth.extent)
        tiles = product.can_tile and not any(vectors.are_few(side, 1, work) for side in sides)
        return tiles and not vectors.is_better(product, self._units(source))

    def _for_attention(self, source: Attention) -> list[Choice]:
        if direct.suits(source, self.capabilities):
            return []  # its two products and its softmax compile sooner apart
        few: list[Choice] = [*streamed.candidates(source, self.capabilities)]
        return few or [*blockings.candidates(source, self.capabilities, self._units(source))]

    def store_given(self, tensor: Tensor, half: bool) -> None:
        if tensor.order is None and isinstance(tensor.source, Known):
            strides = np.abs(tensor.source.array.strides)
            tensor.order = tuple(np.argsort(-strides, kind="stable").tolist())
        dtype = types.FLOAT16 if half else tensor.dtype
        tensor.storage = Linear(dtype)
        # Whatever reads it, so that all of a session's plans share one copy.
        pairs = self.capabilities.quads and self.capabilities.pairs_lines
        if pairs and tensor.array is not None and dtype == types.FLOAT16:
            if Paired.suits(tensor.array.transpose(tensor.order).shape):
                tensor.storage = Paired(dtype)

    def store_result(self, kernel: Kernel, half: bool) -> None:
        half = half and self.writes_pairs(kernel)
        word = types.NUMPY["u32" if kernel.out.type == "bool" else kernel.out.type]
        kernel.out.storage = Linear(types.FLOAT16 if half else word)

    def writes_pairs(self, kernel: Kernel) -> bool:
        """Halves go two to a word, which needs no optional feature of any device."""
        if not kernel.variables or not isinstance(kernel.variables[-1].extent, int):
            return False
        last = kernel.variables[-1]
        if isinstance(kernel.core, Attention) and last is not kernel.core.variables[-1]:
            return False
        rest = address(kernel.out, kernel.position).without_remainders() - Index.of(last)
        return is_multiple(last.extent, 2) and rest.is_multiple(2) and last not in rest.free

    def choices(self, kernel: Kernel) -> list[Choice]:
        """The ways to run a kernel, the default first. Most kernels have no choice."""
        if kernel.core is None:
            return []
        units = self._units(kernel.core)
        if isinstance(kernel.core, Attention):
            return self._for_attention(kernel.core)
        product = Product(kernel.core, kernel.variables)
        ranking = straight_tilings if straight_tilings.suits(product, units) else tilings
        found = ranking.candidates(kernel, product, self.capabilities, units)
        return [x for x in found if self.splits_sums or x.split.depth == 1]

    def choose(self, kernel: Kernel) -> Choice:
        choices = self.choices(kernel)
        if self.trial is not None:
            return choices[min(self.trial, len(choices) - 1)]
        winner = self.winners.get(self.tuning_key(kernel)) if self.winners else None
        return next((x for x in choices if winner and str(x) == winner), choices[0])

    def tuning_key(self, kernel: Kernel) -> str:
        """Equal for kernels that do the same work at sizes of the same magnitude."""
        assert kernel.core is not None
        extents = [hint(variable.extent) for variable in (*kernel.variables, *kernel.core.loops)]
        rows = len(kernel.variables) - 1
        classes = list(map(tilings.size_class, [math.prod(extents[:rows]), *extents[rows:]]))
        text = f"{kernel.describe().lines} {classes} {self._units(kernel.core)}"
        return hashlib.sha256(text.encode()).hexdigest()[:24]

    def schedule(self, kernel: Kernel, words: str) -> list[Dispatch]:
        if kernel.core is None:
            return self._without_core(kernel, words)
        if isinstance(kernel.core, Contraction) and direct.suits(kernel.core, self.capabilities):
            product = Product(kernel.core, kernel.variables)
            return [direct.schedule(kernel, product, self.capabilities).finish(f"{words}_direct")]
        units, choice = self._units(kernel.core), self.choose(kernel)
        if isinstance(choice, streamed.Streaming):
            return streamed.schedule(kernel, self.capabilities, choice, f"{words}_{choice}")
        if isinstance(choice, blockings.Blocking):
            context = tiled.schedule(kernel, self.capabilities, units, choice)
        else:
            product = Product(kernel.core, kernel.variables)
            context = products.schedule(kernel, product, self.capabilities, units, choice)
        return [context.finish(f"{words}_{'matrix' if units.subgroup else 'tiled'}_{choice}")]

    def _dots(self, kernel: Kernel) -> vectors.Dots | None:
        """Its sums, if it takes the schedule for a few vectors."""
        if scatters.suits(kernel) or direct.is_brief(kernel, self.capabilities):
            return None
        sums = vectors.Dots.of(kernel)
        return None if sums is None or direct.is_small_matrix(sums, self.capabilities) else sums

    def can_share_a_dispatch(self, kernel: Kernel) -> bool:
        sums = None if kernel.core else self._dots(kernel)
        return sums is not None and sums.is_narrow

    def _without_core(self, kernel: Kernel, words: str) -> list[Dispatch]:
        capabilities = self.capabilities
        parts = [
            vectors.Part(part, sums, vectors.choose(part, sums, capabilities))
            for part in kernel.parts
            if (sums := self._dots(part))
        ]
        if parts:
            names = "_".join(dict.fromkeys(str(part.sweep) for part in parts))
            return [vectors.schedule(parts, capabilities).finish(f"{words}_vectors_{names}")]
        if scatters.suits(kernel):
            return scatters.schedule(kernel, capabilities, words)
        if direct.is_brief(kernel, capabilities):
            return [maps.schedule(kernel, capabilities, self.literal_sizes).finish(words)]
        if widths := sharing.widths(kernel, capabilities):
            return [maps.in_tiles(kernel, capabilities, widths).finish(words)]
        if rows.suits(kernel):
            return [rows.schedule(kernel, capabilities).finish(f"{words}_rows")]
        return [maps.schedule(kernel, capabilities, self.literal_sizes).finish(words)]
