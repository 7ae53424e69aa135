"""Puts one wide product in place of several that share an input, whether of floats or of bytes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from numpy.typing import NDArray

from texelrt.graph.model import Graph, Node
from texelrt.graph.values import Values

# Every device can bind this much. Larger merged weights might have to be split again.
_MAX_MERGED_BYTES = 128 * 2**20


@dataclass
class Product:
    """`nodes` multiply by `weight`, and then finish each of its columns."""

    nodes: list[Node]
    weight: NDArray[Any]


_P = TypeVar("_P", bound=Product)


def merge(
    graph: Graph,
    values: Values,
    groups: Iterable[list[_P]],
    widened: Callable[[list[_P], Values, str], list[Node]],
) -> None:
    """`widened` gives the nodes of a group's results side by side, named from a stem."""
    replacements: dict[Node, list[Node]] = {}
    for group in groups:
        if len(group) > 1 and sum(p.weight.nbytes for p in group) <= _MAX_MERGED_BYTES:
            first = group[0].nodes[0]
            stem = f"{first.outputs[0]}/merged"
            nodes = widened(group, values, stem)
            # Warnings and profiles speak of the nodes that the user knows.
            nodes[0].name = " + ".join(p.nodes[0].name or p.nodes[0].outputs[0] for p in group)
            widths = {p.nodes[-1].outputs[0]: p.weight.shape[1] for p in group}
            split = values.split(nodes[-1].outputs[0], widths, stem, first.opset)
            replacements.update((node, []) for product in group for node in product.nodes)
            replacements[first] = [*nodes, split]
    graph.nodes = [new for node in graph.nodes for new in replacements.get(node, [node])]
