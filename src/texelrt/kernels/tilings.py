"""Chooses a product's tiles from the device's capabilities and the sizes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from texelrt.kernels.kernel import Capabilities, Kernel
from texelrt.kernels.products import Product, Tiling
from texelrt.kernels.storage import Linear
from texelrt.kernels.sums import Split, Units
from texelrt.kernels.tiles import vectors_each
from texelrt.primitives.expr import Expr
from texelrt.primitives.types import FLOAT16, Array
from texelrt.primitives.walk import largest_load, nodes
from texelrt.sizes.size import Dim, hint, roughly

# A size that changes from run to run gets one tiling for each of these ranges.
_RANGES = (64, 1024, 16384)
CORE_REGISTERS = 65536  # of the GPU that the cost models were fitted on
_OTHER_REGISTERS = 16


def _splits(*texts: str) -> list[Split]:
    return [Split(*map(int, split.split("x"))) for text in texts for split in text.split()]


# The splits, and how many units down and across a worker may take.
_ON_MATRIX_UNITS = (
    _splits(
        "1x1x1 2x2x1 4x1x1 1x4x1 2x4x1 4x2x1 4x4x1 1x8x1",
        "1x2x2 2x1x2 2x2x2 1x4x2 2x4x2 1x1x4 1x2x4 2x1x4 2x2x4 1x1x8 1x2x8 1x1x16",
    ),
    [(1, 1), (1, 2), (2, 1), (4, 1), *itertools.product((2, 3, 4), repeat=2)],
)
_IN_REGISTERS = (
    _splits("16x16x1 16x8x1 8x16x1 8x8x1 32x4x1 8x8x2 8x16x2 8x8x4 4x8x4 4x8x8 4x4x8 4x4x16"),
    [(1, 1), (1, 2), (2, 1), (2, 2), (2, 3), (3, 2)],
)
_EMULATED = _splits("8x8x1 4x8x1 2x16x1 8x2x1 2x4x1"), _splits("2x2x1 1x2x1 1x1x1")


class _Costs(NamedTuple):
    """What each kind of work adds to a time. Only the ranking that they give has a meaning."""

    thousand_products: float
    vector_loaded: float
    short_line: float  # more for a vector whose line is less than 128 bytes
    window: float  # more for a vector whose address has a border test
    vector_reread: float  # from shared memory
    partial_sum: float
    epilogue_node: float
    residual: float  # for each result
    decoding: float = 0  # more for a vector of quantized values
    dots: float = 0  # more for a thousand products whose tiles are not turned
    turning: float = 0  # more for a vector that is turned, or that an idle invocation waits for
    turning_floats: float = 0  # more again, since it takes moves where halves are unpacked anyway
    barrier: float = 0  # for each invocation that waits at it, in a core that has little else to do


class _Model(NamedTuple):
    """A core is limited by its throughput, or by how long one workgroup takes on its own."""

    busy: _Costs
    alone: _Costs
    start: float
    step: float
    strip: float
    strip_with_residual: float


# Fitted to about 3,500 timed tilings of the benchmarks' products on an H100.
_MATRIX_MODEL = _Model(
    _Costs(0.018, 0.31, 0.13, 0, 0.071, 0.36, 0.00096, 0.022, 0.6),
    _Costs(0.079, 0.057, 0, 0.043, 0.012, 2.4, 0.067, 0),
    *(110, 500, 63, 6800),
)
# This one to as many of 30 shapes, in floats and in halves.
_REGISTER_MODEL = _Model(
    _Costs(1.8, 0.012, 0.052, 0.012, 0.018, 0.034, 0.0042, 0.077, 0, 1, 0.024, 0.011, 0.77),
    _Costs(20, 0.016, 0.0092, 0.026, 0.019, 0.16, 0.12, 3.7, 0, 0.39, 0.71, 0.47, 0.087),
    *(400, 49, 34, 10),
)
# Not fitted: it takes shared memory to move a byte for each multiply-add, and caches a fifth.
_NARROW_MODEL = _REGISTER_MODEL._replace(
    busy=_REGISTER_MODEL.busy._replace(vector_reread=0.06, vector_loaded=0.3)
)
# On a CPU, moving a vector costs far more than multiplying it, and nothing waits.
_EMULATED_MODEL = _Model(_Costs(10, 3, 0, 0, 1, 1, 0, 0), _Costs(*[0] * 8), *(0, 0, 0, 0))


def size_class(dim: Dim) -> int:
    """Which range a size is in."""
    dim = roughly(dim)
    return next((at for at, edge in enumerate(_RANGES) if dim <= edge), len(_RANGES))


class Work(NamedTuple):
    """What is known of a product."""

    batch: int
    rows: int
    columns: int
    depth: int
    epilogue: int  # nodes
    has_residual: bool  # a load for each result
    has_window: bool  # and so a border test in each address
    is_plain: bool  # whether the right operand is used as it is loaded
    quantized: tuple[bool, bool]  # of the two operands
    reads_halves: bool  # whether both are stored so

    @staticmethod
    def of(kernel: Kernel, product: Product) -> Work:
        extents = [axis.extent for axis in (product.rows, product.columns, product.depth)]
        for extent in extents:
            size_class(extent)
        (rows, columns, depth), epilogue = map(hint, extents), nodes([kernel.value])
        return Work(
            hint(product.batch.extent),
            *(rows, columns, depth),
            len(epilogue),
            any(x.op == "load" and x.free >= set(kernel.variables) for x in epilogue),
            len(product.depth.variables) > 1,
            product.b.op == "load",
            (_is_quantized(product.a), _is_quantized(product.b)),
            is_in_halves(product.a) and is_in_halves(product.b),
        )


def candidates(
    kernel: Kernel, product: Product, capabilities: Capabilities, units: Units
) -> list[Tiling]:
    """The tilings that fit the device and the product, the likeliest to be fastest first."""
    return _ranked(Work.of(kernel, product), capabilities, units)


@functools.lru_cache(maxsize=256)  # layers repeat
def _ranked(work: Work, capabilities: Capabilities, units: Units) -> list[Tiling]:
    turns = not (any(work.quantized) or units.subgroup or capabilities.emulated)
    tilings, table = _fitting(capabilities, units, turns)
    sizes = np.array([work.rows, work.columns, work.depth])
    times = _times(work, table, capabilities, units)
    # Tiles that are mostly padding come last, but a small device may have no others.
    padded = (table[:, :3] >= np.maximum(2 * sizes, 17 if units.subgroup else 33)).any(axis=1)
    order = np.lexsort((times, padded))[: max(1, int((~padded).sum()))]
    return [tilings[at] for at in order.tolist()]


@functools.cache
def _fitting(capabilities: Capabilities, units: Units, turns: bool) -> tuple[list[Tiling], Array]:
    """The tilings, and a row of numbers for each."""
    tilings, rows = [], []
    for tiling in _all_tilings(capabilities, units, turns):
        split, threads = tiling.split, units.threads(tiling.split)
        vectors = (tiling.rows + tiling.columns) * tiling.depth / units.width
        registers = 1.25 * tiling.rows * tiling.columns * split.depth + 6 * vectors + 32 * threads
        if threads > capabilities.invocations or vectors > 10 * threads:
            continue
        if _registers(tiling, units) > capabilities.registers and not _is_least(tiling, units):
            continue
        if _shared_bytes(tiling, units) > capabilities.shared_for(threads):
            continue
        # NVIDIA's Vulkan driver gives a whole core only the shared memory of one workgroup.
        resident = min(
            capabilities.shared_bytes // _shared_bytes(tiling, units), CORE_REGISTERS // registers
        )
        if resident:
            tilings.append(tiling)
            rows.append(
                (
                    tiling.rows,
                    tiling.columns,
                    tiling.depth,
                    split.rows,
                    split.columns,
                    split.depth,
                    threads,
                    resident,
                    tiling.turned * _vectors_each(tiling, units),
                )
            )
    return tilings, np.array(rows)


def _all_tilings(capabilities: Capabilities, units: Units, turns: bool) -> Iterator[Tiling]:
    m, n, k = units.shape
    splits, shares = _ON_MATRIX_UNITS if units.subgroup else _IN_REGISTERS
    depths = [1, 2, 4, 8]
    if capabilities.emulated:
        # A CPU's compiler takes seconds over a long kernel, and gains nothing from it.
        splits, shares, depths = _EMULATED[bool(units.subgroup)], [(1, 1), (2, 2)], [1]
    for split, (down, across), steps in itertools.product(splits, shares, depths):
        rows, columns = split.rows * down * m, split.columns * across * n
        strips = 1 if capabilities.unrolls else across
        tiling = Tiling(rows, columns, split.depth * steps * k, split, strips)
        yield tiling
        if turns:
            yield replace(tiling, turned=True)


def _vectors_each(tiling: Tiling, units: Units) -> int:
    """How many an invocation fetches for each step."""
    counts = (rows * tiling.depth // units.width for rows in (tiling.rows, tiling.columns))
    return sum(vectors_each(count, units.threads(tiling.split), tiling.turned) for count in counts)


def _registers(tiling: Tiling, units: Units) -> int:
    """A fetched vector takes four, and about as many again for its address and its tests."""
    in_sums = sum(units.registers(tiling.rows, tiling.columns, tiling.split, tiling.turned))
    return in_sums + 8 * _vectors_each(tiling, units) + _OTHER_REGISTERS


def _is_least(tiling: Tiling, units: Units) -> bool:
    """Whether it asks as little as any, so that a device must take it however small it is."""
    (m, n, _), split = units.shape, tiling.split
    one_unit = (tiling.rows, tiling.columns) == (m * split.rows, n * split.columns)
    return one_unit and _vectors_each(tiling, units) <= 2


def _shared_bytes(tiling: Tiling, units: Units) -> int:
    """Whichever way the operands' vectors run."""
    depth, width = tiling.depth, units.width
    operands = sum(
        max(rows * (depth // width | 1), depth * (rows // width | 1))
        for rows in (tiling.rows, tiling.columns)
    )
    return 16 * max(operands, tiling.staged_vectors(units))


def _is_quantized(operand: Expr) -> bool:
    load = largest_load([operand])
    return load is not None and load.data.type != "f32"


def is_in_halves(operand: Expr) -> bool:
    """Whether it comes from a buffer of them."""
    load = largest_load([operand])
    storage = None if load is None else load.data.storage
    return isinstance(storage, Linear) and storage.dtype == FLOAT16


def _model(capabilities: Capabilities, units: Units) -> _Model:
    if capabilities.emulated:
        return _EMULATED_MODEL
    if units.subgroup:
        return _MATRIX_MODEL
    return _REGISTER_MODEL if capabilities.moves_cheaply else _NARROW_MODEL


def _times(work: Work, table: Array, capabilities: Capabilities, units: Units) -> Array:
    rows, columns, depth, down, across, parts, threads, resident, turned = table.T
    sizes = np.array([work.rows, work.columns, work.depth])
    tiles_down, tiles_across, steps = np.ceil(sizes / table[:, :3]).T
    groups = capabilities.rounds(work.batch * tiles_down * tiles_across)
    vectors, area = steps * (rows + columns) * depth / units.width, rows * columns
    decoded = rows * work.quantized[0] + columns * work.quantized[1]
    amounts = np.array(
        [
            steps * area * depth / 1000,
            vectors,
            vectors * np.maximum(0, 8 * units.width / depth - 1),
            vectors * work.has_window,
            steps * (rows * across + columns * down) * depth / units.width,
            area * parts,
            area * max(8, work.epilogue),
            area * work.has_residual,
            steps * decoded * depth / units.width,
            steps * area * depth / 1000 * (turned == 0),
            steps * turned * threads,
            steps * turned * threads * (not work.reads_halves),
            steps * threads / np.minimum(resident, groups),
        ]
    )
    model = _model(capabilities, units)
    strips = rows / (down * units.shape[0])
    alone = model.start + steps * model.step + np.dot(model.alone, amounts) * 32 / threads
    alone += strips * (model.strip + work.has_residual * model.strip_with_residual)
    waves = np.maximum(1, groups / resident)
    waves = np.ceil(waves) if capabilities.counts_cores else waves
    return np.asarray(np.hypot(groups * np.dot(model.busy, amounts), waves * alone))
