"""The back end of `torch.compile`: which nodes of a graph go to the device, and which stay."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.symbolic_convert import InstructionTranslator

from texelrt.pytorch import nodes
from texelrt.pytorch.owner import Owner
from texelrt.pytorch.piece import Piece
from texelrt.pytorch.resident import Resident

_MOST_SPLITS = 4  # each one costs an export
_TRIFLE = 2**16  # elements
# These stay in PyTorch, so that a seed gives its numbers.
_RANDOM = frozenset(
    """bernoulli bernoulli_ exponential_ multinomial normal normal_ poisson rand rand_like randint
    randint_like randn randn_like random_ randperm uniform_""".split()  # noqa: SIM905
)


def compile_graph(owner: Owner, graph: Any, examples: Sequence[Any]) -> Callable[..., Any]:
    frame = InstructionTranslator.current_tx()
    arguments = graph.graph.find_nodes(op="placeholder")
    for node, example in zip(arguments, examples, strict=True):
        node.meta[nodes.KEPT] = type(example) is Resident
        if isinstance(example, torch.nn.Parameter):
            node.meta[nodes.WEIGHT] = "parameter"
        elif "_buffers_" in node.name and type(example) is torch.Tensor:
            node.meta[nodes.WEIGHT] = "buffer"
    for node in {*_stored(frame), *filter(_grows, graph.graph.output_node().all_input_nodes)}:
        node.meta[nodes.KEPT] = _may_stay(node)
    boxed = [at for at, node in enumerate(arguments) if _unbox(node)]
    # Results carry no gradients, but the mode that the graph leaves behind matters to its caller.
    modes = graph.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    last_mode = [node.args[0] for node in modes[-1:]]
    for node in modes:
        graph.graph.erase_node(node)
    staying = [x for x in graph.graph.nodes if x.op == "call_module" or nodes.name(x) in _RANDOM]
    arranged = _Arrangement(owner, _name(frame), 0).of(graph, staying)

    def run(*given: Any) -> Any:
        if boxed:
            given = tuple(x.item() if at in boxed else x for at, x in enumerate(given))
        with torch.no_grad():
            results = arranged(*given)
        for mode in last_mode:
            torch.set_grad_enabled(mode)
        return results

    return run


def _name(frame: Any) -> str:
    code = frame.f_code
    first = frame.f_locals.get(code.co_varnames[0]) if code.co_varnames else None
    return type(first).__name__ if isinstance(first, torch.nn.Module) else str(code.co_qualname)


def _stored(frame: Any) -> Iterator[Any]:
    """What the Python leaves in an object, as in a cache, unless that object is a mere result."""
    for holder, attributes in frame.output.side_effects.store_attr_mutations.items():
        kind = type(getattr(holder, "value", None))
        if not (issubclass(kind, Mapping) or dataclasses.is_dataclass(kind)):
            for variable in attributes.values():
                if variable.is_realized() and hasattr(variable, "proxy"):
                    yield variable.proxy.node


def _grows(node: Any) -> bool:
    """Whether it is an argument with more appended, as a cache of plain tuples is."""
    if node.target is not torch.cat or not node.args or len(node.args[0]) != 2:
        return False
    past, new = node.args[0]
    is_given = past.op == "placeholder" and nodes.WEIGHT not in past.meta
    return bool(is_given and new.op != "placeholder" and nodes.value(node).ndim >= 3)


def _may_stay(node: Any) -> bool:
    x = nodes.value(node)
    return isinstance(x, torch.Tensor) and x.ndim > 1 and x.is_floating_point() and x.is_cpu


def _unbox(node: Any) -> bool:
    """A Python float may come as a float64 tensor that is only read. Then it is taken as is."""
    value, users = nodes.value(node), list(node.users)
    boxed = isinstance(value, torch.Tensor) and value.dtype == torch.float64 and not value.ndim
    if not boxed or not users or any(user.target != "item" for user in users):
        return False
    node.meta["example_value"] = math.nan
    for user in users:
        user.replace_all_uses_with(node)
        node.graph.erase_node(user)
    return True


@dataclasses.dataclass(frozen=True)
class _Arrangement:
    """Makes a graph in which each stretch between the nodes that stay is one call of a `Piece`."""

    owner: Owner
    name: str
    splits: int

    def of(self, module: Any, staying: Collection[Any], after: Any = None) -> Callable[..., Any]:
        graph, copies = fx.Graph(), dict[Any, Any]()
        staying, stretch = set(staying), list[Any]()
        for node in module.graph.nodes:
            if node.op in ("placeholder", "get_attr"):
                copies[node] = graph.node_copy(node)
                copies[node].type = None
            elif node in staying or node.op == "output" or _belongs_to(node, staying):
                self._add(module, stretch, graph, copies)
                if after and node.op == "output":
                    graph.call_function(after)
                copies[node], stretch = graph.node_copy(node, copies.__getitem__), []
            else:
                stretch.append(node)
        forward: Callable[..., Any] = _module(module, graph).forward
        return forward

    def _add(self, module: Any, stretch: list[Any], graph: Any, copies: dict[Any, Any]) -> None:
        if not any(map(_works, stretch)) or (self.owner.whole and _is_trifle(stretch)):
            for node in stretch:
                copies[node] = graph.node_copy(node, copies.__getitem__)
            return
        results, views = _results(stretch)
        inner, arguments = _extract(module, stretch, results)
        piece = Piece(inner, self.owner, self.name, self._split)
        call = graph.call_function(_calling(piece.run), tuple(copies[node] for node in arguments))
        for at, node in enumerate(results):
            copies[node] = graph.call_function(operator.getitem, (call, at))
        for node in filter(views.__contains__, stretch):
            if nodes.is_alias(node, source := nodes.viewed(node)):
                copies[node] = copies[source]
            else:
                copies[node] = graph.node_copy(node, copies.__getitem__)

    def _split(self, module: Any, culprit: Any, reason: str) -> Callable[..., Any] | None:
        """Leaves a node to PyTorch, and its like in the other layers."""
        if self.splits == _MOST_SPLITS or not culprit.op.startswith("call"):
            return None
        reason = f"PyTorch could not export {nodes.name(culprit)}: {reason}"
        self.owner.allow(f"an op of {self.owner.running.part or self.name}", reason)
        alike = [x for x in module.graph.nodes if _place(x) == _place(culprit)]
        count = _calling(lambda: self.owner.count(self.owner.running.part or self.name, reason))
        return dataclasses.replace(self, splits=self.splits + 1).of(module, alike, count)


def _calling(function: Callable[..., Any]) -> Callable[..., Any]:
    """A graph calls plain functions, not methods."""

    def on_texelrt(*arguments: Any) -> Any:
        return function(*arguments)

    return on_texelrt


def _place(node: Any) -> tuple[Any, ...]:
    """What it calls, and from which line."""
    frames = [x for x in (node.stack_trace or "").splitlines() if x.lstrip().startswith("File ")]
    return node.op, node.target, frames[-1:]


def _belongs_to(node: Any, staying: set[Any]) -> bool:
    return nodes.is_item(node) and node.args[0] in staying


def _works(node: Any) -> bool:
    """Whether it does more than make a view or compute a size."""
    if not nodes.tensors(node):
        return node.target is operator.setitem
    source = nodes.viewed(node)
    return source is None or (nodes.is_alias(node, source) and nodes.was_written(nodes.value(node)))


def _is_trifle(stretch: Sequence[Any]) -> bool:
    """Bookkeeping, as on a mask, that would take longer to send than to do."""
    every = {*stretch, *(other for node in stretch for other in node.all_input_nodes)}
    if any(node.meta.get(nodes.WEIGHT) or node.meta.get(nodes.KEPT) for node in every):
        return False
    shapes = (x.shape for node in every for x in nodes.tensors(node))
    return all(math.prod(map(nodes.hint, shape)) < _TRIFLE for shape in shapes)


def _results(stretch: Sequence[Any]) -> tuple[list[Any], set[Any]]:
    """What the device must give, and the views that PyTorch takes afterwards.

    A view of an argument, or of another result, must share its memory, as it would in PyTorch.
    """
    inside = set(stretch)

    def chain(node: Any) -> list[Any]:
        source = nodes.viewed(node) if node in inside else None
        return [node] if source is None else [node, *chain(source)]

    chains = [chain(node) for node in stretch if not inside.issuperset(node.users)]
    plain = Counter(links[-1] for links in chains if not links[0].meta.get(nodes.KEPT))
    wanted: set[Any] = set()
    views: set[Any] = set()
    for links in chains:
        first, root = links[0], links[-1]
        if root not in inside or (plain[root] > 1 and not first.meta.get(nodes.KEPT)):
            views.update(links[:-1])
            wanted.add(root)
        else:
            wanted.add(first)
    for node in views:
        if not nodes.is_alias(node, nodes.viewed(node)):
            wanted.update(node.all_input_nodes)
    return [node for node in stretch if node in wanted and node not in views], views


def _extract(module: Any, stretch: Sequence[Any], results: Sequence[Any]) -> tuple[Any, list[Any]]:
    """The stretch as a graph of its own, and the nodes that are its arguments."""
    graph, copies, inside = fx.Graph(), {}, set(stretch)
    read = dict.fromkeys(x for node in stretch for x in node.all_input_nodes if x not in inside)
    bodies = [x for x in read if x.op == "get_attr" and not nodes.tensors(x)]
    arguments = [node for node in read if node not in bodies]
    for node in arguments:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta = dict(node.meta)
    for node in (*bodies, *stretch):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in results))
    return _module(module, graph), arguments


def _module(root: Any, graph: Any) -> Any:
    for node in graph.nodes:
        node.meta.pop("grapharg", None)  # it holds the first call's argument, which may be a weight
    return fx.GraphModule(root, graph)


def backend_of(owner: Owner) -> Callable[..., Any]:
    return partial(compile_graph, owner)
