"""Recognises the codes of quantized tensors. Bytes less their zero point are exact in halves."""

from __future__ import annotations

from collections.abc import Container

from texelrt.primitives import types
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Tensor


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
