"""Chooses how attention's queries, keys and channels are cut to suit a device."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from texelrt.kernels.attention.common import Axes
from texelrt.kernels.kernel import Capabilities
from texelrt.kernels.sums import Split, Units
from texelrt.kernels.tiles import Tile, runs_along_depth, vectors_each
from texelrt.kernels.tilings import CORE_REGISTERS, size_class
from texelrt.primitives.tensor import Attention
from texelrt.primitives.walk import loads
from texelrt.sizes.size import hint

_ON_MATRIX_UNITS = [Split(down, 1) for down in (1, 2, 3, 4, 6, 8, 16)]
_IN_REGISTERS = [Split(*s) for s in itertools.product((4, 8, 16, 32), (4, 8, 16))]
_OTHER_REGISTERS = 20


@dataclass(frozen=True)
class Blocking:
    """A workgroup takes `queries` by `outputs` of the result, and `keys` at a time.

    With a `step`, operands pass through shared memory that many channels, or keys, at a time, so
    that any head fits. Without one, the queries stay.
    """

    queries: int
    keys: int
    outputs: int
    split: Split
    step: int = 0
    turned: bool = False  # as in `Tiling`
    lean: bool = False  # whether a step's operands are fetched only after the step before

    def __str__(self) -> str:
        split, step = self.split, f"_step{self.step}" * bool(self.step)
        step += "_turned" * self.turned + "_lean" * self.lean
        return f"{self.queries}x{self.outputs}x{self.keys}_by{split.rows}x{split.columns}x1{step}"


@dataclass(frozen=True)
class Head:
    channels: int
    outputs: int
    along_depth: tuple[bool, ...]  # for the query, the key and the value; see `Tile`
    has_bounds: bool
    loads_mask: bool

    @staticmethod
    def of(source: Attention) -> Head:
        axes = Axes(source)
        pairs = zip(source.exprs, axes.of_operands, strict=False)
        ways = tuple(runs_along_depth(expr, *pair) for expr, pair in pairs)
        masks = bool(source.bounds), bool(loads([source.score]))
        return Head(int(axes.channels.extent), int(axes.outputs.extent), ways, *masks)


def _rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class Tiles:
    """Where each tile lies. The less shared memory, the more workgroups a core runs at once."""

    def __init__(self, head: Head, units: Units, blocking: Blocking) -> None:
        (m, n, k), step, ways = units.shape, blocking.step, head.along_depth
        ways = (False,) * 3 if blocking.turned else ways
        channels, keys = step or _rounded_up(head.channels, k), step or blocking.keys
        self.numbered = Tile(m if units.subgroup and not units.quads else 0, n, 4)
        self.query = units.tile(blocking.queries, channels, ways[0]).moved(self.numbered.end)
        query_leaves = bool(units.subgroup) and not step  # for registers
        self.key = units.tile(blocking.keys, channels, ways[1])
        self.key = self.key.moved(self.query.start if query_leaves else self.query.end)
        self.value = units.tile(blocking.outputs, keys, ways[2])
        self.value = self.value.moved(self.query.start if step else self.key.end)
        # In steps, the keys are done with by then. But matrix units stage their peaks there sooner.
        end = self.value.end if step and not units.subgroup else max(self.key.end, self.value.end)
        self.weights = units.tile(blocking.queries, keys, not blocking.turned).moved(end)
        # A matrix of floats for each subgroup: in its own rows of the weights, if they are free.
        self.scratch = Tile(blocking.queries, keys // 2, 4, start=self.weights.start)
        if units.subgroup and not units.half_sums:
            self.scratch = Tile(blocking.queries, n, 4, start=self.weights.end)
        # With quads, the weights stay in registers.
        end = self.weights.start if units.quads else max(self.weights.end, self.scratch.end)
        size = max(self.query.end, self.key.end, end)
        unit = n * blocking.split.columns
        widths = [w for w in range(unit, blocking.outputs + 1, unit) if blocking.outputs % w == 0]
        strips = [Tile(m * blocking.split.rows, width, 4) for width in widths]
        most = 16 * units.threads(blocking.split)  # results in an epilogue
        fitting = (s for s in strips[::-1] if s.size <= size and s.rows * s.depth <= most)
        self.strip = next(fitting, strips[0])
        self.size = max(size, self.strip.size)


def candidates(source: Attention, capabilities: Capabilities, units: Units) -> list[Blocking]:
    """The blockings that fit, the likeliest to be fastest first."""
    axes, head = Axes(source), Head.of(source)
    size_class(axes.queries.extent)
    sizes = hint(axes.batch.extent), hint(axes.queries.extent), hint(axes.keys.extent)
    slants = any(source.variables[-2] in bound.free for bound in source.bounds)
    return _ranked(head, capabilities, units, (*sizes, slants))


@functools.lru_cache(maxsize=64)  # each layer asks several times
def _ranked(
    head: Head, capabilities: Capabilities, units: Units, sizes: tuple[int, int, int, bool]
) -> list[Blocking]:
    fitting = _fitting(head, capabilities, units)
    if capabilities.emulated:  # where a longer kernel only takes longer to compile
        return sorted(fitting, key=lambda x: (_registers(head, units, x), -x.outputs, x.queries))
    return sorted(fitting, key=lambda x: _time(head, capabilities, units, x, *sizes))


@functools.cache
def _fitting(head: Head, capabilities: Capabilities, units: Units) -> list[Blocking]:
    needs: dict[Blocking, int] = {}  # registers
    for blocking in _all_blockings(head, units):
        threads = units.threads(blocking.split)
        if not 32 <= threads <= capabilities.invocations:
            continue
        if _shared_bytes(head, capabilities, units, blocking) > capabilities.shared_for(threads):
            continue
        registers = _registers(head, units, blocking)
        if blocking.step and registers > capabilities.registers:
            blocking = replace(blocking, lean=True)
            registers = _registers(head, units, blocking)
        if registers * threads <= CORE_REGISTERS:
            needs[blocking] = registers
    most = max(min(needs.values(), default=0), capabilities.registers)
    return [blocking for blocking, registers in needs.items() if registers <= most]


def _all_blockings(head: Head, units: Units) -> Iterator[Blocking]:
    m, n, k = units.shape
    splits, shares = (_ON_MATRIX_UNITS, (2, 4, 8)) if units.subgroup else (_IN_REGISTERS, (1, 2))
    # On matrix units, the tile of weights must also hold a matrix of floats.
    least = max(k, 2 * n) if units.subgroup else 8
    for split, down, across in itertools.product(splits, (1, 2), shares):
        unit = n * split.columns
        parts = (1, 2, 3, 4, 6, 8, 16)
        widths = dict.fromkeys(_rounded_up(-(-head.outputs // part), unit) for part in parts)
        for outputs, step in itertools.product(widths, (0, least, 2 * least, 4 * least)):
            if across * unit % (step or least) == 0:
                turned = not units.subgroup and outputs * down > unit
                for way in dict.fromkeys((False, turned)):
                    yield Blocking(down * m * split.rows, across * unit, outputs, split, step, way)


def _shared_bytes(head: Head, capabilities: Capabilities, units: Units, blocking: Blocking) -> int:
    split = blocking.split
    exchanges = split.columns > max(1, capabilities.subgroup)  # a team wider than a subgroup
    return 16 * Tiles(head, units, blocking).size + exchanges * 4 * blocking.queries * split.columns


def _registers(head: Head, units: Units, blocking: Blocking) -> int:
    split, tiles, threads = (
        blocking.split,
        Tiles(head, units, blocking),
        units.threads(blocking.split),
    )
    scores, operands = units.registers(blocking.queries, blocking.keys, split, blocking.turned)
    result, more = units.registers(blocking.queries, blocking.outputs, split, blocking.turned)
    lines = blocking.queries // split.rows  # see `Sums.lines`
    if units.subgroup:
        lines = lines // 8 if units.quads else lines * units.shape[1] // units.subgroup
    query, key, value = (
        vectors_each(tile.rows * tile.depth // tile.width, threads, blocking.turned and way)
        for tile, way in zip((tiles.query, tiles.key, tiles.value), head.along_depth, strict=True)
    )
    if blocking.lean:  # fetched vectors and operands take turns
        passing = max(operands, more, 4 * (query + key), 4 * value) + 3 * (query + key + value)
    elif blocking.step:
        passing = max(operands, more) + 4 * max(query + key, value) + 3 * (query + key + value)
    else:
        passing = max(operands, more) + 4 * max(key, value) + 2 * (key + value)
        passing += 4 * query * bool(units.subgroup)
    if units.quads:  # for the mask's values, and for sums that are copied around a branch
        passing += head.loads_mask * blocking.keys // 2 + bool(blocking.step) * result // 4
    return scores + result + 2 * lines + passing + _OTHER_REGISTERS


def _time(
    head: Head,
    capabilities: Capabilities,
    units: Units,
    blocking: Blocking,
    batch: int,
    queries: int,
    keys: int,
    slants: bool,
) -> float:
    """Only the ranking has a meaning. The weights are fitted to times on an H100 or H200."""
    split, threads, step = blocking.split, units.threads(blocking.split), blocking.step
    channels = _rounded_up(head.channels, step or units.shape[2])
    rows, columns, outputs = blocking.queries, blocking.keys, blocking.outputs
    tiles = batch * math.ceil(queries / rows) * math.ceil(head.outputs / outputs)
    groups = float(capabilities.rounds(tiles))
    costs = _QUAD_COSTS if units.quads else _MATRIX_COSTS if units.subgroup else _REGISTER_COSTS
    needed = _registers(head, units, blocking)
    # A compiler that is short of no registers takes more than a kernel needs.
    spare = 16 * units.quads if units.subgroup else 56 * slants
    registers = min(needed + spare, capabilities.registers)
    resident = min(
        groups,
        capabilities.shared_bytes // _shared_bytes(head, capabilities, units, blocking),
        max(1, CORE_REGISTERS // (threads * registers)),
    )
    loaded = columns * (channels + outputs) + bool(step) * rows * channels
    loaded *= 1 if head.channels % units.shape[2] == 0 else _RAGGED
    reread = columns * (channels + outputs) * split.rows
    reread += rows * split.columns * (columns + channels * bool(step or not units.subgroup))
    barriers = 2 * (channels + columns) / step if step else 2
    work = rows * columns * (channels + outputs), rows * columns, loaded, reread, barriers * threads
    busy = sum(cost * amount for cost, amount in zip(costs, work, strict=False))
    busy *= (_TURNED if blocking.turned else 1) * (_LEAN if blocking.lean else 1)
    busy *= _SPILLING if head.has_bounds and not units.subgroup and needed > _MOST_MASKED else 1
    waiting = barriers * costs[5] + busy * (costs[6] / threads + costs[7])
    # A mask that slants leaves about half of the keys, and a ragged edge as wide as the queries.
    # On quads, the tiles of that edge are slower by enough to matter.
    visited = keys / 2 + rows * (1 if units.quads else 0.5) if slants else keys
    steps = math.ceil(visited / columns) + costs[8]
    steps += head.loads_mask and units.quads  # a tile that loads its mask takes twice as long
    return steps * (groups * busy + math.ceil(groups / resident) * waiting)


# For a multiply-add, a score, a value loaded, a value reread, each invocation at a barrier, the
# wait there, two for working alone, and the steps that starting and ending are worth.
_MATRIX_COSTS = (0.00081, 0.053, 0.013, 0.00091, 0.28, 270, 73, 0.57, 2)
_QUAD_COSTS = (0.001, 0.044, 0.028, 0.0016, 1.1, 130, 150, 0.42, 0.66)
_REGISTER_COSTS = (0.0045, 0.026, 0.075, 0.0024, 0.44, 51, 270, 0.15, 0.25)
_RAGGED = 3  # times the cost of a load that needs no mask
_TURNED, _LEAN, _SPILLING = 0.84, 1.25, 1.25  # of the time that it takes otherwise
_MOST_MASKED = 210  # registers, which leave enough of NVIDIA's 255 for the branch of a masked tile
