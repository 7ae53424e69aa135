"""Sends an op call to the trace under way, or else to a device."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from texelrt import flags
from texelrt.backends import HOST
from texelrt.backends.base import Device
from texelrt.primitives.types import Array
from texelrt.runtime.session import chosen_device
from texelrt.tensors import eager, trace
from texelrt.tensors.held import Held, Placement
from texelrt.tensors.integers import TracedInt
from texelrt.tensors.operators import Operator, standard
from texelrt.tensors.stateful import Stateful

if TYPE_CHECKING:
    from texelrt.tensors.tensor import Tensor

# The device, or None to follow the operands; whether in f16; whether strict.
using: ContextVar[tuple[Device | None, bool, bool]] = ContextVar(
    "texelrt.functional", default=(None, False, False)
)
_default_device = lru_cache(16)(partial(chosen_device, "auto", None))


def device_for(operands: Iterable[Any], strict: bool, chosen: flags.Flags) -> Device:
    homes = (x.device for x in operands if isinstance(x, Held | Stateful) and x.device is not HOST)
    return using.get()[0] or next(homes, None) or _default_device(strict, chosen)


def placement(operands: Iterable[Any], device: Device | None = None) -> Placement:
    _, half, strict = using.get()
    chosen = flags.resolve()
    return Placement(device or device_for(operands, strict, chosen), chosen, half, strict)


def call(
    operator: Operator,
    operands: Sequence[Held | Array | None],
    attributes: Mapping[str, Any],
    outputs: int = 1,
) -> list[Tensor]:
    if tracing := trace.current.get():
        return tracing.record(operator, operands, attributes, outputs)
    return eager.run(placement(operands), operator, operands, attributes, outputs)


def op(op_type: str, *operands: Held | Array | None, **attributes: Any) -> Tensor:
    """One of ONNX's ops with one result, on operands that have the types that it takes."""
    return call(standard(op_type), operands, attributes)[0]


def ints(numbers: Iterable[Any]) -> Held | Array:
    """Sizes or positions as an operand. Those that are traced stay data."""
    numbers = list(numbers)
    if any(isinstance(number, TracedInt) for number in numbers):
        if tracing := trace.current.get():
            return tracing.vector(numbers)
        raise trace.escaped()
    return np.array(numbers, np.int64)
