"""The arithmetic that every back end has, with its meaning given in NumPy.

These are the shader languages' own operations, with their gaps: `min` and `max` may drop a NaN, and
`sin` and `cos` are accurate only from -pi to pi. `functions` builds the dependable forms on them.

Floats are added, multiplied and divided just as written. Only `fma` leaves a driver any freedom.
`widen` takes the half in a word's low bits, and gives the bits of the same float.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from texelrt.primitives.types import NUMPY, Array, Type


def _divide(a: Array, b: Array) -> Any:
    if a.dtype.kind == "f":
        return a / b
    return np.where((a < 0) == (b < 0), a // b, -(-a // b))


OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "min": np.minimum,
    "max": np.maximum,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    # Integers and booleans
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "widen": lambda x: x.astype(np.uint16).view(np.float16).astype(np.float32).view(np.uint32),
    # Floats
    "fma": lambda a, b, c: a * b + c,  # a device may round once or twice
    "neg": np.negative,
    "abs": np.abs,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "round": np.rint,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp": np.exp,
    "exp2": np.exp2,
    "log": np.log,
    "log2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
}
COMPARISONS = ("lt", "le", "eq")


def compute(op: str, type: Type, args: Sequence[Array]) -> Array:
    with np.errstate(all="ignore"):
        if op == "cast":
            return args[0].astype(NUMPY[type])
        if op == "bitcast":
            return args[0].view(NUMPY[type])
        return np.asarray(OPERATIONS[op](*args), NUMPY[type])
