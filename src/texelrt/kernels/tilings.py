"""Chooses a product's tiles from the device's capabilities and the sizes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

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
    splits, shares = _ON_MATRIX_UNITS if units.subgroup else _IN_REGISTERS
    for split, (down, across), steps in itertools.product(splits, shares, (1, 2, 4, 8)):
        threads = units.threads(split)
        tiling = Tiling(
            split.rows * down * m, split.columns * across * n, split.depth * steps * k, split
        )
        loads = (tiling.rows + tiling.columns) * tiling.depth / units.tile(4, 8).width / threads
        if (
            threads > capabilities.invocations
            or loads > 10
            or threads * _registers(tiling, units) > 65536
        ):
            continue
        # A CPU's compiler takes seconds over a long kernel, and gains nothing from it.
        if capabilities.emulated and (down * across * steps > 4 or loads > 4 or split.depth > 1):
            continue
        if _shared_bytes(tiling, units) <= capabilities.shared_bytes:
            yield tiling


def _splits(text: str) -> list[Split]:
    return [Split(*map(int, split.split("x"))) for split in text.split()]


# The splits, and how many units down and across a worker may take.
_ON_MATRIX_UNITS = (
    _splits(
        "1x1x1 2x2x1 4x1x1 1x4x1 2x4x1 4x2x1 4x4x1 1x8x1 1x1x4 1x2x2 2x1x2 2x2x2 1x2x4 1x4x2 2x1x4 1x1x8 2x4x2 2x2x4 1x2x8 1x1x16"
    ),
    [
        (1, 1),
        (1, 2),
        (2, 1),
        (2, 2),
        (2, 3),
        (3, 2),
        (2, 4),
        (4, 2),
        (3, 3),
        (3, 4),
        (4, 3),
        (4, 4),
        (4, 1),
    ],
)
_IN_REGISTERS = (
    _splits("16x16x1 16x8x1 8x16x1 8x8x1 32x4x1 8x8x2 8x16x2 8x8x4 4x8x4 4x8x8 4x4x8 4x4x16"),
    [(1, 1), (1, 2), (2, 1), (2, 2)],
)


def _shared_bytes(tiling: Tiling, units: Units) -> int:
    """Whichever way the operands' vectors run."""
    operands = sum(
        max(units.tile(rows, tiling.depth, along).size for along in (True, False))
        for rows in (tiling.rows, tiling.columns)
    )
    return 16 * max(operands, tiling.strip(units).size * tiling.split.depth)


def _registers(tiling: Tiling, units: Units) -> float:
    """About how many an invocation needs: its sums, what it has fetched, and a rest."""
    fetched = (tiling.rows + tiling.columns) * tiling.depth * 4 / units.tile(4, 8).width
    sums = tiling.rows * tiling.columns * tiling.split.depth
    return (1.25 * sums + 1.5 * fetched) / units.threads(tiling.split) + 32


def _is_useful(tiling: Tiling, units: Units, rows: int, columns: int, depth: int) -> bool:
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
    arithmetic = area * tiling.depth / (1400 if units.subgroup else 100)
    busy = max(arithmetic, loaded / 28, (loaded + reread / (1 if units.subgroup else 6)) / 128)
    waves = -(-groups // capabilities.parallelism)
    threads = units.threads(split)
    resident = min(
        waves,
        max(
            1,
            min(
                65536 // (threads * _registers(tiling, units)),
                capabilities.shared_bytes // _shared_bytes(tiling, units),
            ),
        ),
    )
    latency = 700 + busy * max(1, 128 / threads)
    finish = area * split.depth / 16
    return waves * (steps * max(busy, latency / resident) + max(finish, (800 + finish) / resident))
