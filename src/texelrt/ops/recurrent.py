"""RNN, GRU and LSTM.

The inputs' share of every gate is one product. The steps are then written out: all of them if they
are few, and else a block that is repeated, so that one plan serves every length. The plan itself
repeats it where it can, and else a Loop does. Both directions and every sequence take all steps;
the results are picked from the states afterwards.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from texelrt.errors import InputError
from texelrt.graph.model import Graph, Node, Port
from texelrt.ops import cells
from texelrt.ops.checks import (
    check_shape,
    of_rank,
    one_of,
)
from texelrt.ops.control import LOOPS, Repeats
from texelrt.ops.table import Call, op
from texelrt.primitives import compose
from texelrt.primitives import expr as ex
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Tensor, constant, contraction, sizes, tensor
from texelrt.primitives.types import FLOAT32, INT32
from texelrt.sizes.index import Index
from texelrt.sizes.size import Dim, ceil_div, hint

_BLOCK = 32  # steps in one submit of a Loop, and the most that are written out
_TURN = 8  # steps in one turn of a loop inside a plan
_PART = "\0part"  # the attribute of a node that does one part of the work


class _Inputs(NamedTuple):
    x: Tensor
    w: Tensor
    r: Tensor
    bias: Tensor | None = None
    lengths: Tensor | None = None
    hidden: Tensor | None = None
    cell: Tensor | None = None
    peepholes: Tensor | None = None


@op(*cells.GATES)
def recurrent(call: Call, *inputs: Tensor) -> Sequence[Tensor]:
    part: Callable[..., Sequence[Tensor]] | None = call.attribute(_PART, None)
    if part:
        return part(call, *inputs)
    given = _checked(call, inputs)
    count = given.x.shape[0]
    _, first, drive = _begin(call, *inputs)
    weights = given.r, given.bias, given.peepholes
    is_short = count <= _BLOCK if isinstance(count, int) else count <= 1
    if is_short or all(x is None or x.array is not None for x in inputs):  # constants need no loop
        states = _steps(call, first, drive, *weights)
        return _results(call, given, compose.concat(states or [first], 0), lambda step: [step])

    def turn(number: Expr, state: Tensor) -> tuple[Tensor, Tensor]:
        return _block_of(_TURN, call, number, state, drive, *weights)

    rows = call.tracing.repeat(ceil_div(count, _TURN), first, _TURN * first.size, turn)
    if rows is None:
        raise Repeats("it has many steps")
    return _results(call, given, rows, lambda step: [step // _TURN, step % _TURN])


def _checked(call: Call, inputs: Sequence[Tensor]) -> _Inputs:
    """With time as the first axis, whatever the layout."""
    given = _Inputs(*inputs)
    for name, x in (
        ("X", given.x),
        ("R", given.r),
        ("initial_h", given.hidden),
        ("initial_c", given.cell),
    ):
        if x is not None:
            of_rank(x, name, 3)
    if call.attribute("layout", 0):
        given = given._replace(
            x=_swapped(given.x),
            hidden=given.hidden and _swapped(given.hidden),
            cell=given.cell and _swapped(given.cell),
        )
    ways, batch = len(_backward(call)), given.x.shape[1]
    width = call.attribute("hidden_size", given.r.shape[2])
    gates = cells.GATES[call.op_type] * width
    check_shape(given.w, [ways, gates, given.x.shape[2]], "W")
    check_shape(given.r, [ways, gates, width], "R")
    check_shape(given.bias, [ways, 2 * gates], "B")
    check_shape(given.lengths, [batch], "sequence_lens")
    check_shape(given.hidden, [ways, batch, width], "initial_h")
    check_shape(given.cell, [ways, batch, width], "initial_c")
    check_shape(given.peepholes, [ways, 3 * width], "P")
    if width < 1:
        raise InputError(f"hidden_size is {hint(width)}")
    return given


def _swapped(x: Tensor) -> Tensor:
    return compose.transpose(x, [1, 0, 2])


def _backward(call: Call) -> list[bool]:
    direction = one_of(call, "direction", "forward", "reverse", "bidirectional")
    return [False, True] if direction == "bidirectional" else [direction == "reverse"]


def _lengths(given: _Inputs) -> Tensor:
    count, batch = given.x.shape[:2]
    if given.lengths is None:
        return tensor([batch], INT32, lambda _: ex.const(count, "i32"))

    def checked(value: Expr) -> Expr:
        valid = (value >= 0) & (value <= count)
        return ex.require(valid, value.cast("i32"), "sequence_lens is out of range")

    return compose.elementwise(checked, given.lengths, dtype=INT32)


def _turned(call: Call, way: Index, at: Index, length: Expr, count: Dim) -> Index:
    """The time of a step, and equally the step of a time."""
    if not any(_backward(call)):
        return at
    goes_forward = ex.less(way, len(_backward(call)) - 1)
    return ex.lookup(ex.select(goes_forward, ex.index_value(at), length - 1 - at), count)


def _begin(call: Call, *inputs: Tensor) -> list[Tensor]:
    """The number of blocks, the first state, and what the inputs add to the gates at each step."""
    given = _checked(call, inputs)
    (count, batch, depth), (ways, gates, width) = given.x.shape, given.r.shape
    product = contraction(
        (count, batch, ways, gates),
        given.x.dtype,
        [depth],
        lambda at, inner: (given.x[at[:2] + inner], given.w[at[2:] + inner]),
    )
    lengths, starts = _lengths(given), [given.hidden, given.cell][: 1 + (call.op_type == "LSTM")]

    def drive(step: Index, way: Index, item: Index, gate: Index) -> Expr:
        value = product[_turned(call, way, step, lengths[item], count), item, way, gate]
        return value + cells.outer_bias(call, given.bias, way, gate)

    def state(_: Index, way: Index, item: Index, part: Index, unit: Index) -> Expr:
        values = [x[way, item, unit] if x else ex.const(0, "f32") for x in starts]
        return ex.select(ex.less(part, 1), values[0], values[-1])

    return [
        sizes(max(1, ceil_div(count, _BLOCK))),
        tensor((1, ways, batch, len(starts), width), FLOAT32, state),
        tensor((count, ways, batch, gates), FLOAT32, drive),
    ]


def _steps(call: Call, state: Tensor, drive: Tensor, *weights: Tensor | None) -> list[Tensor]:
    states = []
    for step in range(drive.shape[0]):
        state = cells.advance(call, state, _row(drive, step), *weights)
        states.append(state)
    return states


def _row(x: Tensor, row: int) -> Tensor:
    """The shader loads the row's number, so that all steps share it."""
    number = ex.node("load", "i32", indices=(Index.of(0),), data=constant([row], INT32))
    return tensor(x.shape[1:], x.dtype, lambda *at: x[[ex.lookup(number, x.shape[0]), *at]])


def _block(call: Call, number: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
    return _block_of(_BLOCK, call, number[()].cast("i32"), *inputs)


def _block_of(
    count: int, call: Call, number: Expr, state: Tensor, drive: Tensor, *weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The last state and all the states. Steps past the end take the last input again."""

    def element(step: Index, *at: Index) -> Expr:
        return drive[[ex.lookup(number * count + step, drive.shape[0]), *at]]

    states = _steps(call, state, tensor((count, *drive.shape[1:]), FLOAT32, element), *weights)
    return states[-1], compose.concat(states, 0)


def _end(call: Call, states: Tensor, *inputs: Tensor) -> list[Tensor]:
    def place(step: Index) -> list[Index]:
        return [step // _BLOCK, step % _BLOCK]

    return _results(call, _checked(call, inputs), states, place)


def _results(
    call: Call, given: _Inputs, states: Tensor, place: Callable[[Index], list[Index]]
) -> list[Tensor]:
    (count, batch, _), (ways, _, width) = given.x.shape, given.r.shape
    lengths, dtype = _lengths(given), given.x.dtype

    def output(time: Index, way: Index, item: Index, unit: Index) -> Expr:
        step = _turned(call, way, time, lengths[item], count)
        value = states[[*place(step), way, item, 0, unit]]
        return ex.select(lengths[item] > time, value, 0.0)

    def last(part: int) -> Tensor:
        def element(way: Index, item: Index, unit: Index) -> Expr:
            step = ex.lookup(lengths[item] - 1, max(count, 1))
            return ex.select(lengths[item] > 0, states[[*place(step), way, item, part, unit]], 0.0)

        return tensor((ways, batch, width), dtype, element)

    y = tensor((count, ways, batch, width), dtype, output)
    finals = map(last, range(1 + (call.op_type == "LSTM")))
    if call.attribute("layout", 0):
        return [compose.transpose(y, [2, 0, 1, 3]), *map(_swapped, finals)]
    return [y, *finals]


def _as_loop(node: Node) -> Graph:
    name = node.name or next(filter(None, node.outputs))

    def part(work: Callable[..., object], inputs: Sequence[str], outputs: Sequence[str]) -> Node:
        # It is of no opset, since no schema describes its inputs.
        attributes = node.attributes | {_PART: work}
        return Node(node.op_type, list(inputs), list(outputs), attributes, name, opset=0)

    def ports(*names: str) -> list[Port]:
        return [Port(name) for name in names if name]

    names = "blocks first drive number going before after block last states"
    blocks, first, drive, number, going, before, after, block, last, states = (
        f"\0{word}" for word in names.split()
    )
    weights = [node.inputs[at] if at < len(node.inputs) else "" for at in (2, 3, 7)]
    step = part(_block, [number, before, drive, *weights], [after, block])
    body = Graph([step], ports(number, going, before), ports(going, after, block), {})
    loop = Node("Loop", [blocks, "", first], [last, states], {"body": body}, name, opset=16)
    loop.captures = list(filter(None, [drive, *weights]))
    begin = part(_begin, node.inputs, [blocks, first, drive])
    end = part(_end, [states, *node.inputs], node.outputs)
    return Graph([begin, loop, end], [], ports(*node.outputs), {})


LOOPS.update(dict.fromkeys(cells.GATES, _as_loop))
