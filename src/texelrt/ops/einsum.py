"""Einsum, as a chain of contractions of two operands each."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from texelrt.errors import InputError, ModelError
from texelrt.ops.table import Call, op
from texelrt.primitives import compose
from texelrt.primitives import expr as ex
from texelrt.primitives.compose import show
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Tensor, contraction, tensor
from texelrt.sizes.index import Index
from texelrt.sizes.size import Dim, hint, product

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


@dataclass(frozen=True, eq=False)
class _Operand:
    tensor: Tensor
    labels: list[str]  # letters, and for the axes of an ellipsis their distance from its end

    def read(self, position: Mapping[str, Index], sizes: Mapping[str, Dim]) -> Expr:
        whole, at = [sizes[n] for n in self.labels], [position[n] for n in self.labels]
        return self.tensor[compose.spread(self.tensor.shape, whole, at)]


def _labels(term: str, hidden: int) -> list[str]:
    before, dots, after = term.partition("...")
    return [*before, *map(str, range(hidden if dots else 0, 0, -1)), *after]


def _parse(equation: str, inputs: Sequence[Tensor]) -> tuple[list[_Operand], list[str]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(inputs) or not all(map(_TERM.fullmatch, [*terms, right])):
        raise ModelError(f"{equation!r} is not an equation for {len(inputs)} operands")
    operands, hidden = [], 0
    for term, x in zip(terms, inputs, strict=True):
        unnamed = x.rank - len(term.replace("...", ""))
        operands.append(_Operand(x, _labels(term, unnamed)))
        if len(operands[-1].labels) != x.rank:
            raise InputError(f"the term {term!r} does not suit the shape {show(x.shape)}")
        hidden = max(hidden, unnamed)
    counts = Counter(filter(str.isalpha, left))
    if not arrow:
        right = "..." + "".join(sorted(label for label, count in counts.items() if count == 1))
    letters = right.replace("...", "")
    if len(set(letters)) != len(letters) or not set(letters) <= set(counts):
        raise ModelError(f"the result of {equation!r} repeats a letter or has a new one")
    return operands, _labels(right, hidden)


def _sizes(operands: Sequence[_Operand]) -> dict[str, Dim]:
    sizes: dict[str, Dim] = {}
    for operand in operands:
        own: dict[str, Dim] = {}
        for label, dim in zip(operand.labels, operand.tensor.shape, strict=True):
            compose.agree(own.setdefault(label, dim), dim, "the sizes of a diagonal")
            (sizes[label],) = compose.broadcast_shapes([sizes.get(label, 1)], [dim])
    return sizes


def _combine(parts: Sequence[_Operand], kept: list[str], sizes: Mapping[str, Dim]) -> _Operand:
    """Multiplies one or two operands, and sums over the labels that are not kept."""
    summed = [label for label in _labels_of(parts) if label not in kept]
    shape, extents = ([sizes[label] for label in labels] for labels in (kept, summed))
    dtype = parts[0].tensor.dtype

    def read(at: Sequence[Index], inner: Sequence[Index], part: int) -> Expr:
        return parts[part].read(dict(zip(kept + summed, [*at, *inner], strict=True)), sizes)

    if len(parts) == 1:
        result = tensor(
            shape, dtype, lambda *at: ex.reduce("add", extents, lambda *inner: read(at, inner, 0))
        )
    elif summed:
        result = contraction(
            shape, dtype, extents, lambda at, inner: (read(at, inner, 0), read(at, inner, 1))
        )
    else:
        result = tensor(shape, dtype, lambda *at: read(at, (), 0) * read(at, (), 1))
    return _Operand(result, kept)


def _labels_of(operands: Sequence[_Operand]) -> list[str]:
    return list(dict.fromkeys(label for operand in operands for label in operand.labels))


@op("Einsum", word="matmul_einsum")
def einsum(call: Call, *inputs: Tensor) -> Tensor:
    operands, result = _parse(call.attribute("equation"), inputs)
    sizes = _sizes(operands)

    def needed(*parts: _Operand) -> list[str]:
        others = _labels_of([operand for operand in operands if operand not in parts])
        return [label for label in _labels_of(parts) if label in result or label in others]

    for at, operand in enumerate(operands):
        if len(operands) > 1 and set(needed(operand)) != set(operand.labels):
            operands[at] = _combine([operand], needed(operand), sizes)
    while len(operands) > 2:
        first = operands[0]
        second = min(
            operands[1:], key=lambda other: hint(product(sizes[n] for n in needed(first, other)))
        )
        operands[0] = _combine([first, second], needed(first, second), sizes)
        operands.remove(second)
    return _combine(operands, result, sizes).tensor
