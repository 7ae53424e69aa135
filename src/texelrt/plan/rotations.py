"""Restates a rotary embedding that is written out as two slices and a concatenation.

Each element then has one partner, which is no masked load, so a product can compute both.
"""

from __future__ import annotations

from collections.abc import Iterable

from texelrt.primitives import expr as ex
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Map, Tensor
from texelrt.primitives.walk import Rewriter, definition, loads, substitute
from texelrt.sizes.index import Index, Var
from texelrt.sizes.size import same

_REACH = 3  # maps between a half and the whole: a slice, a sign and a cast
_MOST_ELEMENTS = 2**14  # of one token's heads


def restate_rotations(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        source, size = tensor.source, tensor.size
        if not isinstance(source, Map) or source.value.op != "masked" or not tensor.rank:
            continue
        is_token = isinstance(size, int) and size <= _MOST_ELEMENTS and tensor.shape[-1] % 4 == 0
        if is_token and (value := _swapped(source.value, source.variables[-1])) is not None:
            tensor.source = Map(source.variables, (value,))


def _swapped(value: Expr, channel: Var) -> Expr | None:
    """`value` anew, if each half of its channels is a function of one tensor's other half."""
    half = Var(channel.extent // 2)
    place, at = Index.of(half), Index.of(channel)
    first, second = (
        _from_the_whole(substitute(value, [channel], [place + start]), half)
        for start in (0, half.extent)
    )
    found = loads([first]), loads([second])
    if list(map(len, found)) != [1, 1] or not found[1][0].indices:
        return None
    (upper,), (lower,) = found
    whole, outer = lower.data, lower.indices[:-1]
    if lower.indices[-1] != place or upper is not whole[[*outer, place + half.extent]]:
        return None
    partner = whole[[*outer, (at + half.extent) % channel.extent]]
    moved = Rewriter(replace={upper: partner, lower: partner}.get)
    result = ex.select(ex.less(at, half.extent), moved(first), moved(second))
    is_whole = same(whole.shape[-1], channel.extent)
    return result if is_whole and half not in result.free else None


def _from_the_whole(value: Expr, half: Var) -> Expr:
    """Writes out the maps that have only half of the channels."""
    for _ in range(_REACH):
        found = loads([value])
        if (
            len(found) != 1
            or not found[0].indices
            or not same(found[0].data.shape[-1], half.extent)
        ):
            break
        if (inner := definition(found[0])) is None:
            break
        value = Rewriter(replace={found[0]: inner}.get)(value)
    return value
