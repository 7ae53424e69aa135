"""Names a traced graph by what it computes, so that another process knows it again."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

# What these do is settled by the versions. Anyone else's function may be edited at any time.
_MODULES = ("torch", "_operator", "operator", "math", "builtins")
_NAMESPACES = ("aten", "prims", "higher_order")
_PLAIN = (
    *(type(None), type(...), bool, int, float, complex, str, slice, range, torch.Size),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


class _Unnamed(Exception):
    pass


def fingerprint(module: Any, *details: object) -> str | None:
    """None if the graph calls or holds something that text does not pin down."""
    try:
        lines = [_tools(), repr(ambient()), repr(details), *_lines(module)]
    except _Unnamed:
        return None
    return "export " + hashlib.sha256("\n".join(lines).encode()).hexdigest()


def ambient() -> tuple[object, ...]:
    """PyTorch's global settings that change what a call means."""
    casts = [(kind, torch.is_autocast_enabled(kind)) for kind in ("cpu", "cuda")]
    return torch.get_default_dtype(), [torch.get_autocast_dtype(kind) for kind, on in casts if on]


@functools.cache
def _tools() -> str:
    ours = hashlib.sha256(Path(__file__).with_name("translate.py").read_bytes()).hexdigest()
    return f"{ours} {torch.__version__} {torch.version.git_version} {version('onnxscript')}"


def _lines(module: Any) -> Iterator[str]:
    numbers = {node: at for at, node in enumerate(module.graph.nodes)}
    for node in numbers:
        arguments = fx.map_arg((node.args, node.kwargs), lambda x: f"\0{numbers[x]}")
        if not all(isinstance(leaf, _PLAIN) for leaf in pytree.tree_leaves(arguments)):
            raise _Unnamed
        yield f"{node.op} {_target(module, node)} {arguments}"


def _target(module: Any, node: Any) -> object:
    target = node.target
    if node.op in ("placeholder", "output"):
        return ""
    if node.op == "call_method":
        return target
    if node.op == "get_attr" and isinstance(inner := getattr(module, target, None), fx.GraphModule):
        return list(_lines(inner))
    if node.op != "call_function":
        raise _Unnamed
    if isinstance(target, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
        name = str(target) if not isinstance(target, torch._ops.HigherOrderOperator) else None
        if name and name.partition(".")[0] not in _NAMESPACES:
            raise _Unnamed
        return name or target.name()
    home = getattr(target, "__module__", None) or ""
    name = getattr(target, "__qualname__", "<")
    if home.partition(".")[0] not in _MODULES or "<lambda>" in name or name == "<":
        raise _Unnamed
    return f"{home} {name} {target.__name__}"
