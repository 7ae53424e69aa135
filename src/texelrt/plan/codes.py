"""Products of quantized tensors. Bytes less their zero point are exact in halves."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace

from texelrt.primitives import expr as ex
from texelrt.primitives import types
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Contraction, Fed, Map, Tensor
from texelrt.primitives.walk import ancestors, definition, loads, substitute
from texelrt.sizes.index import Index, Var
from texelrt.sizes.size import same

_REACH = 6  # how many views may stand between a product and the scaling of its factor
_ONE = ex.const(1, "f32")


def is_code(value: Expr, known: Container[Tensor] = ()) -> bool:
    """Whether it is a byte, or one less another, or a copy of a `known` tensor of those."""
    if value.op in ("masked", "select"):
        return all(is_code(branch, known) for branch in value.args[1:])
    if value.op == "load":
        return value.data in known
    return all(map(_is_byte, value.args if value.op == "sub" else [value]))


def _is_byte(value: Expr) -> bool:
    if value.type != "f32" or value.op not in ("const", "cast"):
        return False
    if value.op == "const":
        return value.constant in range(-255, 256)
    (code,) = value.args
    return code.op == "load" and types.bits(code.data.dtype) <= 8


def take_scales_out(roots: Sequence[Tensor]) -> None:
    """Where both factors are codes times a scale, sums the codes and scales that sum."""
    for tensor in ancestors(roots):
        source = tensor.source
        if not isinstance(source, Contraction):
            continue
        # The weights first, since in most models that ends the search at once.
        right = _unscaled(source.exprs[1], set(source.loops), _REACH)
        left = right and _unscaled(source.exprs[0], set(source.loops), _REACH)
        if left and right and (left[1] is not _ONE or right[1] is not _ONE):
            for before, after in zip(source.exprs, (left[0], right[0]), strict=True):
                _pass_on_layout(before, after)
            _scale_afterwards(
                tensor, replace(source, exprs=(left[0], right[0])), left[1] * right[1]
            )


def _unscaled(value: Expr, loops: set[Var], reach: int) -> tuple[Expr, Expr] | None:
    """The codes of a factor, and a scale that all the terms of a sum share."""
    if value.op == "masked" and value.args[2] is ex.const(0, "f32"):
        found = _unscaled(value.args[1], loops, reach)
        if found is None or not all(map(_is_in_range, loads([found[1]]))):
            return None
        return ex.masked(value.args[0], found[0], 0.0), found[1]
    if value.op == "mul":
        codes, scale = value.args
        is_shared = scale.free.isdisjoint(loops) and scale.op in ("const", "load")
        return (codes, scale) if is_shared and _stands_for_codes(codes) else None
    if value.op != "const" and _stands_for_codes(value):
        return value, _ONE
    source = value.data.source if value.op == "load" and reach else None
    if not isinstance(source, Map) or source.value.op not in ("load", "masked", "mul"):
        return None
    inner = definition(value)
    return None if inner is None else _unscaled(inner, loops, reach - 1)


def _stands_for_codes(value: Expr) -> bool:
    source = value.data.source if value.op == "load" else None
    return is_code(source.value if isinstance(source, Map) else value)


def _is_in_range(load: Expr) -> bool:
    places = zip(load.indices, load.data.shape, strict=True)
    return all(ex.inside(*place) is ex.TRUE for place in places)


def _pass_on_layout(before: Expr, after: Expr) -> None:
    """The codes should lie as the product wished its factor to."""
    for wanted in loads([before]):
        for codes in (load.data for load in loads([after])):
            alike = codes.rank == wanted.data.rank and all(
                map(same, codes.shape, wanted.data.shape)
            )
            if alike and codes.order is None and not isinstance(codes.source, Fed):
                codes.order = wanted.data.order


def _scale_afterwards(tensor: Tensor, source: Contraction, scale: Expr) -> None:
    sums = Tensor(tensor.shape, types.FLOAT32, source)
    sums.order, sums.origin, sums.serial = tensor.order, tensor.origin, tensor.serial - 0.5
    variables = tuple(map(Var, tensor.shape))
    at = list(map(Index.of, variables))
    tensor.source = Map(variables, (sums[at] * substitute(scale, source.variables, at),))
