"""Chooses the tiles of a product that `straight.py` runs."""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace

import numpy as np

from texelrt.kernels.kernel import Capabilities, Kernel
from texelrt.kernels.products import Product, Tiling
from texelrt.kernels.straight import CHUNK, SHORT_EPILOGUE
from texelrt.kernels.sums import Split, Units
from texelrt.kernels.tiles import runs_along_depth
from texelrt.kernels.tilings import CORE_REGISTERS, Work, is_in_halves
from texelrt.primitives.types import Array

_SPLITS = [
    Split(*map(int, text))
    for text in "121 141 181 221 241 411 421 112 122 142 222 114 124 144 118 128".split()  # noqa: SIM905
]
_OTHER_REGISTERS, _LONG_EPILOGUE_REGISTERS = 24, 90
_MOST_UNITS = 16  # of a subgroup


def suits(product: Product, units: Units) -> bool:
    """Floats would take too many registers on their way, and quantized weights too many loads."""
    if not (units.quads and is_in_halves(product.b)):
        return False
    return runs_along_depth(product.b, product.columns, product.depth)


def candidates(
    kernel: Kernel, product: Product, capabilities: Capabilities, units: Units
) -> list[Tiling]:
    """The likeliest to be fastest first."""
    return _ranked(Work.of(kernel, product), capabilities, units)


@functools.lru_cache(maxsize=256)  # layers repeat
def _ranked(work: Work, capabilities: Capabilities, units: Units) -> list[Tiling]:
    tilings, table = _fitting(capabilities, units)
    sizes = np.array([work.rows, work.columns, work.depth])
    padded = (table[:, :3] >= np.maximum(2 * sizes, 33)).any(axis=1)
    most = np.minimum(capabilities.registers, CORE_REGISTERS // (32 * table[:, 3:6].prod(axis=1)))
    spills = _registers(work, table) > most
    order = np.lexsort((_times(work, table, capabilities), padded, spills))
    doubled = _is_doubled(work, table, capabilities)
    return [
        replace(tilings[at], doubled=True) if doubled[at] else tilings[at]
        for at in order[: max(1, int((~padded & ~spills).sum()))].tolist()
    ]


@functools.cache
def _fitting(capabilities: Capabilities, units: Units) -> tuple[list[Tiling], Array]:
    """The tilings, and a row of numbers for each."""
    tilings, table = [], []
    shares = itertools.product((1, 2, 3, 4, 5, 6, 7, 8), (1, 2, 3, 4), (1, 2, 4))
    for (down, across, chunks), split in itertools.product(shares, _SPLITS):
        rows, columns = 16 * down * split.rows, 16 * across * split.columns
        tiling = Tiling(rows, columns, CHUNK * chunks * split.depth, split, straight=True)
        left = 16 * max(units.tile(rows, tiling.depth, way).size for way in (True, False))
        shared = max(left, 16 * tiling.staged_vectors(units))
        # Joining partial sums takes registers that the largest share does not leave.
        if down * across + (split.depth > 1) <= _MOST_UNITS and shared <= capabilities.shared_bytes:
            tilings.append(tiling)
            table.append(
                (rows, columns, tiling.depth, split.rows, split.columns, split.depth, shared, left)
            )
    return tilings, np.array(table)


def _registers(work: Work, table: Array) -> Array:
    rows, columns, depth, down, across, parts = table.T[:6]
    threads = 32 * down * across * parts
    left = np.ceil(rows * depth / (8 * threads))
    right = columns * depth * down / (8 * threads)
    arrives_early = (work.depth % depth > 0) | (not work.is_plain)
    sums = rows * columns * parts / threads
    in_loop = 6 * left + (4 + 4 * arrives_early) * right + _OTHER_REGISTERS
    at_end = _LONG_EPILOGUE_REGISTERS * (work.epilogue > SHORT_EPILOGUE)
    return np.asarray(sums + np.maximum(in_loop, at_end))


def _rounds(work: Work, table: Array, capabilities: Capabilities) -> tuple[Array, Array]:
    """How many workgroups the busiest core gets, and how many it holds at once."""
    rows, columns, _, down, across, parts, shared, _ = table.T
    tiles = work.batch * np.ceil(work.rows / rows) * np.ceil(work.columns / columns)
    by_registers = CORE_REGISTERS // (32 * down * across * parts * _registers(work, table))
    resident = np.maximum(1, np.minimum(capabilities.shared_bytes // shared, by_registers))
    return capabilities.rounds(tiles), resident


def _is_doubled(work: Work, table: Array, capabilities: Capabilities) -> Array:
    """A workgroup that has its core to itself has the room, and no other to hide its barriers."""
    rows, columns, depth, down, across, _, _, left = table.T
    is_alone = np.minimum(*_rounds(work, table, capabilities)) <= 1
    has_registers = rows * columns < 16 * 16 * _MOST_UNITS * down * across
    has_room = 2 * left <= capabilities.shared_bytes
    return np.asarray(is_alone & has_registers & has_room & (work.depth > depth))


def _times(work: Work, table: Array, capabilities: Capabilities) -> Array:
    """A core is limited by its throughput, or by how long one workgroup takes on its own."""
    rows, columns, depth, down, across, parts = table.T[:6]
    subgroups, steps, area = down * across * parts, np.ceil(work.depth / depth), rows * columns
    groups, resident = _rounds(work, table, capabilities)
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
    times = np.hypot(busy, np.ceil(groups / resident) * alone)
    return np.asarray(times * np.where(depth < 64, _SHALLOW, 1))


# Fitted to about 3,800 tilings on an H100, timed inside whole models: a product that is repeated
# alone finds its weights in the cache, and so waits too little. They are for a thousand products; a
# vector of the left operand, and more if its line is short, or has a border test; reading it again;
# a vector of the right operand; more for a left one in a deep tile; a subgroup's step; a result,
# and more for a narrow store; a partial sum; an epilogue's node; and a residual.
_BUSY = (0.05, 0.09, 0.028, 0.048, 0.017, 0.083, 0.22, 9.8, 0.052, 0.031, 0.041, 0.0011, 0.094)
_ALONE = (0.098, 0.33, 0.52, 0.25, 0.0017, 0.058, 0.097, 1.5, 0.081, 0.081, 0.024, 0.03, 0.25)
_WAITS = (760, 100, 210, 0.48, 0.41)
_SHALLOW = 1.1  # of the whole time
