"""Which names a graph reads and defines, and an order in which its nodes can run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from texelrt.errors import ModelError
from texelrt.graph.model import Graph, Node


def reads(node: Node) -> list[str]:
    """Every name that the node needs, those of its subgraphs included."""
    return [name for name in node.inputs + node.captures if name]


def node_reads(node: Node) -> list[str]:
    """`reads`, with each name once."""
    return list(dict.fromkeys(reads(node)))


def needed_nodes(graph: Graph, outputs: Iterable[str]) -> list[Node]:
    wanted, nodes = set(filter(None, outputs)), []
    for node in reversed(graph.nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(reads(node))
            nodes.append(node)
    return nodes[::-1]


def subgraphs(node: Node) -> Iterator[Graph]:
    for value in node.attributes.values():
        if isinstance(value, Graph):
            yield value
        elif isinstance(value, list) and value and isinstance(value[0], Graph):
            yield from value


def free_names(graph: Graph) -> list[str]:
    """The names that the graph reads without defining them."""
    defined = {"", *graph.constants, *(port.name for port in graph.inputs)}
    defined.update(name for node in graph.nodes for name in node.outputs)
    used = [name for node in graph.nodes for name in reads(node)]
    used += [port.name for port in graph.outputs]
    return [name for name in dict.fromkeys(used) if name not in defined]


def captured_names(node: Node) -> list[str]:
    return list(dict.fromkeys(name for graph in subgraphs(node) for name in free_names(graph)))


def check_closed(graph: Graph) -> None:
    """Raises unless the graph defines all that it reads."""
    for name in free_names(graph):
        reader = next((node.label for node in graph.nodes if name in reads(node)), None)
        what = f"{reader} reads" if reader else "the graph has the output"
        raise ModelError(f"{what} {name!r}, which no node, input or initializer defines")


def defined_twice(name: str) -> ModelError:
    return ModelError(f"the name {name!r} is defined twice in one graph")


def sorted_nodes(graph: Graph) -> list[Node]:
    """The nodes with each after those that it reads from. An order that works is kept."""
    producers = _producers(graph)
    done: dict[Node, None] = {}
    for root in graph.nodes:
        # A depth-first walk on a stack of its own: a chain can be longer than Python's stack.
        path = {root: iter(reads(root))}
        stack = [root]
        while stack:
            name = next(path[stack[-1]], None)
            if name is None:
                done[stack.pop()] = None
            elif (producer := producers.get(name)) and producer not in done:
                if producer in path:
                    raise ModelError(f"the graph has a cycle through {producer.label}")
                path[producer] = iter(reads(producer))
                stack.append(producer)
    return list(done)


def _producers(graph: Graph) -> dict[str, Node | None]:
    producers: dict[str, Node | None] = dict.fromkeys(graph.constants)
    definitions: list[tuple[str, Node | None]] = [(port.name, None) for port in graph.inputs]
    definitions += [(name, node) for node in graph.nodes for name in node.outputs]
    for name, node in definitions:
        if name and name in producers:
            raise defined_twice(name)
        producers[name] = node
    return producers
