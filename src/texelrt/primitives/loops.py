"""A loop that one plan holds: some of its kernels run again and again, on memory that they keep."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from texelrt.primitives import expr as ex
from texelrt.primitives.compose import elementwise
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Fed, Shape, Tensor, tensor
from texelrt.primitives.types import INT32, DType
from texelrt.sizes.index import Index
from texelrt.sizes.size import Dim


class Carried(Fed):
    """To its readers it is an input. But it lies in working memory, and the plan writes it."""


class Assignment(NamedTuple):
    value: Tensor
    target: Tensor  # which is carried
    starts: tuple[Dim | Index, ...]


@dataclass(eq=False)
class Loop:
    turns: Dim
    before: list[Assignment]
    each_turn: list[Assignment]
    rows: Tensor  # of all the turns, along a new first axis. Only this is read after the loop.


Body = Callable[[Expr, Tensor], tuple[Tensor, Tensor]]


def loop(turns: Dim, first: Tensor, body: Body) -> Loop:
    """`body` takes the number of the turn and a state, and gives the next state and a row."""
    turn, filling, state = (
        _carried((), INT32),
        _carried((), INT32),
        _carried(first.shape, first.dtype),
    )
    before = [_set(turn, tensor((), INT32, lambda: ex.const(0, "i32"))), _set(state, first)]
    # With a copy of the number, the last three assignments need not wait for one another.
    each_turn = [_set(filling, turn)]
    following, row = body(turn[()], state)
    rows, number = _carried((turns, *row.shape), row.dtype), filling[()]
    # It reads the number, so that the planner counts the binding that its position needs.
    value = tensor((1, *row.shape), row.dtype, lambda _, *at: ex.select(number < turns, row[at], 0))
    each_turn += [
        Assignment(value, rows, (ex.lookup(number, turns), *[0] * row.rank)),
        _set(state, following),
        _set(turn, tensor((), INT32, lambda: number + 1)),
    ]
    return Loop(turns, before, each_turn, rows)


def _carried(shape: Shape, dtype: DType) -> Tensor:
    return Tensor(shape, dtype, Carried(""))


def _set(target: Tensor, value: Tensor) -> Assignment:
    return Assignment(elementwise(lambda x: x, value), target, (0,) * target.rank)
