"""The back end of `torch.compile`.

Its graphs take weights and sizes as arguments. A session is fast only if weights are constants, so
they are exported as such, and each call checks that they are still the same.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from texelrt.pytorch.exported import Exported

_MOST_EXPORTS = 32  # of one graph: PyTorch gives the same one to each module of a class


class Compiled:
    def __init__(self, graph: Any, examples: Sequence[Any], options: Mapping[str, Any]) -> None:
        self._graph, self._options = graph, options
        nodes = graph.graph.find_nodes(op="placeholder")
        traced: list[Any] = [None if _unbox(node) else node.meta["example_value"] for node in nodes]
        graph.recompile()
        tensors = [at for at, x in enumerate(traced) if isinstance(x, torch.Tensor)]
        self._weights = [at for at in tensors if _is_weight(nodes[at], examples[at])]
        self._fed = [at for at in tensors if at not in self._weights]
        self._changing = [
            [axis for axis, size in enumerate(traced[at].shape) if not isinstance(size, int)]
            for at in self._fed
        ]
        axes = {
            traced[at].shape[axis].node.expr: (at, axis)
            for at, changing in zip(self._fed, self._changing, strict=True)
            for axis in changing
        }
        # A size is read from a tensor's shape where it can be. Any other number is a constant.
        self._sizes = {
            at: axes[x.node.expr]
            for at, x in enumerate(traced)
            if isinstance(x, torch.SymInt) and x.node.expr in axes
        }
        self._numbers = [at for at in range(len(nodes)) if at not in (*tensors, *self._sizes)]
        self._exports: list[tuple[list[Any], list[Any], Exported]] = []

    def run(self, *arguments: Any) -> Any:
        fed, weights = ([arguments[at] for at in part] for part in (self._fed, self._weights))
        key = [(id(w), w._version, w.data_ptr()) for w in weights]
        numbers = {at: _plain(arguments[at]) for at in self._numbers}
        key += numbers.values()
        for known, alive, exported in self._exports:
            if known == key and all(w() is not None for w in alive) and not exported.misfit(fed):
                return exported.run_flat(fed)
        shapes = [dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in self._changing]
        module = _Closed(self._graph, arguments, numbers, self._fed, self._weights, self._sizes)
        exported = Exported(module.eval(), (fed,), {}, (shapes,), self._options)
        current = [entry for entry in self._exports if _is_current(*entry[:2])]
        entry = key, list(map(weakref.ref, weights)), exported
        self._exports = [entry, *current][:_MOST_EXPORTS]
        return exported.run_flat(fed)


def _unbox(node: Any) -> bool:
    """A Python float may come as a float64 tensor that is only read. Then it is taken as is."""
    value, users = node.meta["example_value"], list(node.users)
    boxed = isinstance(value, torch.Tensor) and value.dtype == torch.float64 and not value.ndim
    if not boxed or any(user.target != "item" for user in users):
        return False
    for user in users:
        user.replace_all_uses_with(node)
        node.graph.erase_node(user)
    return True


def _plain(number: Any) -> Any:
    return number.item() if isinstance(number, torch.Tensor) else number


def _is_weight(node: Any, example: Any) -> bool:
    """A tensor that was made in inference mode does not count its changes, so it must be fed."""
    held = isinstance(example, torch.nn.Parameter) or "_buffers_" in node.name
    return held and not example.is_inference()


def _is_current(key: list[Any], references: list[Any]) -> bool:
    weights = [reference() for reference in references]
    return all(
        w is not None and (id(w), w._version, w.data_ptr()) == known
        for w, known in zip(weights, key, strict=False)
    )


class _Closed(torch.nn.Module):  # type: ignore[misc]
    """The graph with all its arguments filled in, but for the tensors that are fed."""

    def __init__(
        self,
        graph: Any,
        arguments: Sequence[Any],
        numbers: dict[int, Any],
        fed: list[int],
        weights: list[int],
        sizes: dict[int, tuple[int, int]],
    ) -> None:
        super().__init__()
        self.graph, self.fed, self.weights, self.sizes = graph, fed, weights, sizes
        self.numbers = [numbers.get(at) for at in range(len(arguments))]
        for at in weights:
            self.register_buffer(f"weight{at}", arguments[at].detach())

    def forward(self, tensors: list[Any]) -> Any:
        values: dict[int, Any] = dict(enumerate(self.numbers))
        values.update(zip(self.fed, tensors, strict=True))
        values.update((at, getattr(self, f"weight{at}")) for at in self.weights)
        values.update({at: values[of].shape[axis] for at, (of, axis) in self.sizes.items()})
        return self.graph(*values.values())
