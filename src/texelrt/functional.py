"""Every supported op as a function on tensors: `add`, `conv`, `max_pool`, `scatter_nd` and so on.

A function has its ONNX op's name in snake case. It takes the op's inputs by position or by name,
and its attributes by name. `outputs=2` asks for optional outputs too.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from texelrt import flags
from texelrt.backends.base import Stats
from texelrt.runtime.session import chosen_device, is_half
from texelrt.tensors import calls, dispatch, eager
from texelrt.tensors.tensor import Tensor


@contextmanager
def using(
    backend: str = "auto",
    device: int | str | None = None,
    precision: str = "f32",
    strict: bool = False,
    **flag_values: object,
) -> Iterator[None]:
    """Gives the ops in the block, on this thread or task, the options that a session takes."""
    chosen = None if (backend, device) == ("auto", None) else chosen_device(backend, device, strict)
    token = dispatch.using.set((chosen, is_half(precision), strict))
    try:
        with flags.override(**flag_values):
            yield
    finally:
        dispatch.using.reset(token)


def stats() -> Stats:
    """The counts for all op calls together, as they are now."""
    return copy.copy(eager.stats)


def release() -> None:
    """Gives back the plans and the working memory that op calls keep. Tensors stay valid."""
    eager.release()


@cache
def _function(name: str) -> Callable[..., Any]:
    operator = calls.operators()[name]
    binder = calls.Binder(operator)

    def function(*inputs: Any, **keywords: Any) -> Tensor | tuple[Tensor, ...]:
        operands, attributes, outputs = binder.bind(inputs, keywords)
        results = dispatch.call(operator, operands, attributes, outputs)
        return results[0] if outputs == 1 and operator.op_type != "Split" else tuple(results)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = (
        f"The op {operator.op_type} of {operator.domain or 'ONNX'}, opset {operator.opset}.\n\n"
        f"Inputs: {', '.join(binder.inputs) or 'by position'}.\n"
        f"Attributes: {', '.join(binder.attributes) or 'none listed'}."
    )
    return function


def __getattr__(name: str) -> Callable[..., Any]:
    # Underscores do not count, since `matmul` and `topk` are what people type.
    names = {known.replace("_", ""): known for known in calls.operators()}
    if name.startswith("_") or name.replace("_", "") not in names:
        raise AttributeError(f"there is no op {name!r}; {flags.suggest(name, names.values())}")
    function = globals()[name] = _function(names[name.replace("_", "")])
    return function


def __dir__() -> list[str]:
    return sorted([*calls.operators(), "release", "stats", "using"])
