"""Chooses a product's tiles from the device's capabilities and the sizes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

from texelrt.kernels.kernel import Capabilities
from texelrt.kernels.products import Product, Tiling
from texelrt.kernels.sums import Split, Units
from texelrt.sizes.size import Dim, hint

# A size that changes from run to run gets one tiling for each of these ranges.
_RANGES = (64, 1024, 16384)


def typical(dim: Dim) -> int:
    """The example value, under a guard that others are of its magnitude."""
    for edge in _RANGES:
        if dim <= edge:
            break
    return hint(dim)


def candidates(product: Product, capabilities: Capabilities, units: Units) -> list[Tiling]:
    """Every tiling that fits the device, the likeliest to be fastest first."""
    sizes = [typical(axis.extent) for axis in (product.rows, product.columns, product.depth)]
    batch = hint(product.batch.extent)
    fitting = [t for t in _fitting(capabilities, units) if _is_useful(t, units, *sizes)]
    return sorted(fitting, key=lambda t: _cost(t, units, capabilities, batch, *sizes))


@functools.cache
def _fitting(capabilities: Capabilities, units: Units) -> list[Tiling]:
    return list(_enumerate(capabilities, units))


def _enumerate(capabilities: Capabilities, units: Units) -> Iterator[Tiling]:
    m, n, k = units.shape
    splits = _MATRIX_SPLITS if units.subgroup else _REGISTER_SPLITS
    shapes = [
        (1, 1),
        (1, 2),
        (2, 1),
        (2, 2),
        (2, 4),
        (4, 2),
        (4, 4),
        (2, 3),
        (3, 2),
        (4, 3),
        (3, 4),
    ]
    for split, (down, across), steps in itertools.product(
        splits, shapes[: 11 if units.subgroup else 4], (1, 2, 4, 8)
    ):
        if units.threads(split) > min(256, capabilities.invocations) and split.workers > 1:
            continue
        tiling = Tiling(
            split.rows * down * m, split.columns * across * n, split.depth * steps * k, split
        )
        loads = (
            (tiling.rows + tiling.columns)
            * tiling.depth
            / units.tile(4, 8).width
            / units.threads(split)
        )
        # A CPU's compiler takes seconds over a long kernel, and gains nothing from it.
        if loads > 12 or (
            capabilities.emulated and (down * across * steps > 4 or loads > 4 or split.depth > 1)
        ):
            continue
        for buffers in (1, 2):
            if 16 * _most_vectors(tiling, units, buffers) <= capabilities.shared_bytes:
                yield replace(tiling, buffers=buffers)


_MATRIX_SPLITS = [
    Split(*s)
    for s in [
        (1, 1, 1),
        (2, 2, 1),
        (4, 1, 1),
        (1, 4, 1),
        (2, 4, 1),
        (4, 2, 1),
        (1, 1, 4),
        (1, 2, 2),
        (2, 1, 2),
        (2, 2, 2),
        (1, 2, 4),
        (2, 1, 4),
        (1, 1, 8),
    ]
]
_REGISTER_SPLITS = [
    Split(*s)
    for s in [
        (16, 16, 1),
        (16, 8, 1),
        (8, 16, 1),
        (8, 8, 1),
        (32, 4, 1),
        (8, 8, 2),
        (8, 8, 4),
        (4, 8, 4),
        (4, 8, 8),
        (4, 4, 8),
        (4, 4, 16),
    ]
]


def _most_vectors(tiling: Tiling, units: Units, buffers: int) -> int:
    """Shared memory, whichever way the operands' vectors run."""
    operands = sum(
        max(units.tile(rows, tiling.depth, along).size for along in (True, False))
        for rows in (tiling.rows, tiling.columns)
    )
    return max(operands * buffers, tiling.strip(units).size * tiling.split.depth)


def _is_useful(tiling: Tiling, units: Units, rows: int, columns: int, depth: int) -> bool:
    if tiling.buffers == 2 and depth <= tiling.depth:
        return False
    least = 16 * (1 if units.subgroup else 2)
    return (
        tiling.rows < max(2 * rows, least + 1)
        and tiling.columns < max(2 * columns, least + 1)
        and tiling.depth < max(2 * depth, least + 1)
    )


def _cost(
    tiling: Tiling,
    units: Units,
    capabilities: Capabilities,
    batch: int,
    rows: int,
    columns: int,
    depth: int,
) -> float:
    """A rough time, in cycles of one of the device's cores."""
    groups = batch * -(-rows // tiling.rows) * -(-columns // tiling.columns)
    steps = -(-depth // tiling.depth)
    split, area = tiling.split, tiling.rows * tiling.columns
    size = 2 if units.subgroup else 4
    loaded = (tiling.rows + tiling.columns) * tiling.depth * size
    reread = (tiling.rows * split.columns + tiling.columns * split.rows) * tiling.depth * size
    arithmetic = area * tiling.depth / (1024 if units.subgroup else 128)
    busy = max(arithmetic, loaded / 40, (loaded + reread / (1 if units.subgroup else 6)) / 128)
    waves = -(-groups // capabilities.parallelism)
    threads = units.threads(split)
    resident = min(waves, max(1, 65536 // (threads * (area * split.depth // threads + 70))))
    latency = 600 + 100 * (2 - tiling.buffers) + busy * max(1, 128 / threads)
    finish = area * split.depth / 16
    return waves * (steps * max(busy, latency / resident) + max(finish, (800 + finish) / resident))
