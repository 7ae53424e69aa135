"""What the nodes of a graph of Dynamo's are, going by the fake values that it traced.

Nothing here compares a symbolic size, since that would add a guard.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.utils import _pytree as pytree

NUMBERS = (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)
# Keys of `meta`
WEIGHT = "texelrt weight"  # an argument that is a "parameter" or a "buffer"
KEPT = "texelrt kept"  # a value that stays on the device between calls


def value(node: Any) -> Any:
    return node.meta.get("example_value")


def tensors(node: Any) -> list[Any]:
    return [leaf for leaf in pytree.tree_leaves(value(node)) if isinstance(leaf, torch.Tensor)]


def name(node: Any) -> str:
    return str(getattr(node.target, "__name__", node.target))


def hint(size: Any) -> int:
    """Its value in the trace, or a large one if it depends on data."""
    found = size if isinstance(size, int) else size.node.hint
    return 2**31 if found is None else int(found)


def is_item(node: Any) -> bool:
    """Whether it picks one of a call's several results."""
    return node.target is operator.getitem and isinstance(value(node.args[0]), tuple | list)


def viewed(node: Any) -> Any:
    """The argument whose memory its result has, or None."""
    if is_item(node):
        return node.args[0] if viewed(node.args[0]) else None
    mine = _storages(node)
    return next((other for other in node.all_input_nodes if mine & _storages(other)), None)


def is_alias(node: Any, other: Any) -> bool:
    """Whether it is that very tensor again, as after a write or a cast to its own type."""
    return _geometry(value(node)) == _geometry(value(other)) is not None


def was_written(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and not x.is_inference() and x._version > 0


def _storages(node: Any) -> set[int]:
    return {x.untyped_storage()._cdata for x in tensors(node) if x.layout == torch.strided}


def _geometry(x: Any) -> str | None:
    if not isinstance(x, torch.Tensor):
        return None
    return f"{x.shape} {x.stride()} {x.storage_offset()} {x.dtype} {x.is_conj()}"


def memory_order(x: Any) -> list[int] | None:
    """Its axes from the outermost in, unless that is their own order."""
    strides = list(map(hint, x.stride()))
    long = [stride for stride, size in zip(strides, x.shape, strict=True) if hint(size) > 1]
    if 0 in long or long == sorted(long, reverse=True):
        return None
    return sorted(range(x.ndim), key=lambda axis: -strides[axis])
