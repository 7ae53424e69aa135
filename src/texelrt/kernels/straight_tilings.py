"""Chooses the tiles of a product that `straight.py` runs."""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

import numpy as np

from texelrt.kernels.kernel import Capabilities, Kernel
from texelrt.kernels.products import Product, Tiling
from texelrt.kernels.straight import CHUNK, SHORT_EPILOGUE
from texelrt.kernels.sums import Split, Units
from texelrt.kernels.tiles import runs_along_depth
from texelrt.kernels.tilings import CORE_REGISTERS, has_residual, size_class
from texelrt.primitives.types import FLOAT16, Array
from texelrt.primitives.walk import largest_load, nodes
from texelrt.sizes.size import hint

_SPLITS = [
    Split(*map(int, text))
    for text in "121 141 181 221 241 411 421 112 122 142 222 114 124 144 118 128".split()  # noqa: SIM905
]
_OTHER_REGISTERS, _LONG_EPILOGUE_REGISTERS = 24, 90


class Work(NamedTuple):
    """What is known of a product."""

    batch: int
    rows: int
    columns: int
    depth: int
    epilogue: int  # nodes
    has_residual: bool
    has_window: bool  # and so a border test in each address
    is_plain: bool  # whether the right operand is used as it is loaded


def suits(product: Product, units: Units) -> bool:
    """Floats would take too many registers on their way, and quantized weights too many loads."""
    load = largest_load([product.b])
    if not units.quads or load is None or load.data.storage.dtype != FLOAT16:
        return False
    return runs_along_depth(product.b, product.columns, product.depth)


def candidates(
    kernel: Kernel, product: Product, capabilities: Capabilities, units: Units
) -> list[Tiling]:
    """The likeliest to be fastest first."""
    extents = [axis.extent for axis in (product.rows, product.columns, product.depth)]
    for extent in extents:
        size_class(extent)
    rows, columns, depth = map(hint, extents)
    work = Work(
        hint(product.batch.extent),
        *(rows, columns, depth),
        len(nodes([kernel.value])),
        has_residual(kernel),
        len(product.depth.variables) > 1,
        product.b.op == "load",
    )
    return _ranked(work, capabilities, units)


@functools.lru_cache(maxsize=256)  # layers repeat
def _ranked(work: Work, capabilities: Capabilities, units: Units) -> list[Tiling]:
    tilings, table = _fitting(capabilities, units)
    sizes = np.array([work.rows, work.columns, work.depth])
    padded = (table[:, :3] >= np.maximum(2 * sizes, 33)).any(axis=1)
    most = np.minimum(capabilities.registers, CORE_REGISTERS // (32 * table[:, 3:6].prod(axis=1)))
    spills = _registers(work, table) > most
    order = np.lexsort((_times(work, table, capabilities), padded, spills))
    return [tilings[at] for at in order[: max(1, int((~padded & ~spills).sum()))].tolist()]


@functools.cache
def _fitting(capabilities: Capabilities, units: Units) -> tuple[list[Tiling], Array]:
    """The tilings, and a row of numbers for each."""
    tilings, table = [], []
    shares = itertools.product((1, 2, 3, 4, 5, 6, 8), (1, 2, 3, 4), (1, 2, 4))
    for (down, across, chunks), split in itertools.product(shares, _SPLITS):
        rows, columns = 16 * down * split.rows, 16 * across * split.columns
        tiling = Tiling(rows, columns, CHUNK * chunks * split.depth, split, straight=True)
        left = (units.tile(rows, tiling.depth, way).size for way in (True, False))
        shared = 16 * max(*left, tiling.staged_vectors(units))
        if down * across <= 16 and shared <= capabilities.shared_bytes:
            tilings.append(tiling)
            table.append(
                (rows, columns, tiling.depth, split.rows, split.columns, split.depth, shared)
            )
    return tilings, np.array(table)


def _registers(work: Work, table: Array) -> Array:
    rows, columns, depth, down, across, parts, _ = table.T
    threads = 32 * down * across * parts
    left = np.ceil(rows * depth / (8 * threads))
    right = columns * depth * down / (8 * threads)
    arrives_early = (work.depth % depth > 0) | (not work.is_plain)
    sums = rows * columns * parts / threads
    in_loop = 6 * left + (4 + 4 * arrives_early) * right + _OTHER_REGISTERS
    at_end = _LONG_EPILOGUE_REGISTERS * (work.epilogue > SHORT_EPILOGUE)
    return np.asarray(sums + np.maximum(in_loop, at_end))


def _times(work: Work, table: Array, capabilities: Capabilities) -> Array:
    """A core is limited by its throughput, or by how long one workgroup takes on its own."""
    rows, columns, depth, down, across, parts, shared = table.T
    subgroups, steps, area = down * across * parts, np.ceil(work.depth / depth), rows * columns
    tiles = work.batch * np.ceil(work.rows / rows) * np.ceil(work.columns / columns)
    groups = capabilities.rounds(tiles)
    by_registers = CORE_REGISTERS // (32 * subgroups * _registers(work, table))
    resident = np.maximum(1, np.minimum(capabilities.shared_bytes // shared, by_registers))
    left, right = steps * depth * rows / 8, steps * depth * columns * down / 8  # vectors
    amounts = np.array(
        [
            steps * depth * area / 1000,
            left,
            left * (depth < 64),
            left * work.has_window,
            left * across,
            right,
            left * (depth > 64 * parts),
            steps * subgroups,
            area,
            area * (columns // across % 32 > 0),
            area * parts * (parts > 1),
            area * work.epilogue,
            area * work.has_residual,
        ]
    )
    # A core has four schedulers, and each takes whole subgroups.
    start, step, strip, for_left, for_right = _WAITS
    alone = start + steps * step + np.dot(_ALONE, amounts) / np.minimum(subgroups, 4)
    alone += (parts > 1) * rows / (16 * down) * strip
    alone += (for_left * left + for_right * right) / subgroups
    busy = np.ceil(groups * subgroups / 4) * 4 / subgroups * np.dot(_BUSY, amounts)
    return np.asarray(np.hypot(busy, np.ceil(groups / resident) * alone))


# Fitted to about 3,800 tilings on an H100, timed inside whole models: a product that is repeated
# alone finds its weights in the cache, and so waits too little. They are for a thousand products; a
# vector of the left operand, and more if its line is short, or has a border test; reading it again;
# a vector of the right operand; more for a left one in a deep tile; a subgroup's step; a result,
# and more for a narrow store; a partial sum; an epilogue's node; and a residual.
_BUSY = (0.05, 0.09, 0.028, 0.048, 0.017, 0.083, 0.22, 9.8, 0.052, 0.031, 0.041, 0.0011, 0.094)
_ALONE = (0.098, 0.33, 0.52, 0.25, 0.0017, 0.058, 0.097, 1.5, 0.081, 0.081, 0.024, 0.03, 0.25)
_WAITS = (760, 100, 210, 0.48, 0.41)
