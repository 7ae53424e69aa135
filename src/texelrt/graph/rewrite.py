"""Rewrites that need no shapes. They give a new graph and leave the old one as it is."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from texelrt.graph.integers import merge_integer_products
from texelrt.graph.merging import Product, merge
from texelrt.graph.model import Graph, Node
from texelrt.graph.order import captured_names, needed_nodes, reads
from texelrt.graph.values import Values


def rewrite(graph: Graph) -> Graph:
    """Drops what is unused, folds batch norms and merges products that share an input."""
    graph = replace(graph, nodes=list(map(_copy, graph.nodes)), constants=dict(graph.constants))
    # From here on the nodes are copies, which each step changes in place.
    for step in (_drop_dead, _share_searches, _drop_identities, _fold_batch_norms, _merge_products):
        step(graph)
    merge_integer_products(graph)
    _drop_dead(graph)
    return graph


def _copy(node: Node) -> Node:
    def rewritten(value: Any) -> Any:
        if isinstance(value, list) and value and isinstance(value[0], Graph):
            return list(map(rewrite, value))
        return rewrite(value) if isinstance(value, Graph) else value

    attributes = {name: rewritten(value) for name, value in node.attributes.items()}
    copy = replace(node, inputs=[*node.inputs], outputs=[*node.outputs], attributes=attributes)
    copy.captures = captured_names(copy)
    return copy


def _is(node: Node, *op_types: str) -> bool:
    return node.op_type in op_types and not node.domain


def _drop_dead(graph: Graph) -> None:
    needed = {port.name for port in graph.outputs + graph.optional_inputs if port.name}
    graph.nodes = needed_nodes(graph, needed)
    needed.update(name for node in graph.nodes for name in reads(node))
    graph.constants = {name: value for name, value in graph.constants.items() if name in needed}


def _share_searches(graph: Graph) -> None:
    """Exporters repeat NonZero for each use of a mask, and each would wait for the device."""
    found: dict[str, str] = {}
    for node in graph.nodes:
        if _is(node, "NonZero"):
            first = found.setdefault(node.inputs[0], node.outputs[0])
            if first != node.outputs[0]:
                node.op_type, node.inputs = "Identity", [first]


def _drop_identities(graph: Graph) -> None:
    """An Identity stays only where both its ends have names that are seen from outside."""
    fixed = {port.name for port in graph.outputs}
    fixed.update(name for node in graph.nodes for name in node.captures)
    sources: dict[str, str] = {}  # the output of a dropped Identity: the value that it stood for
    renamed: dict[str, str] = {}  # a value: the fixed name that it takes over
    renamable: set[str] = set()
    kept = []
    for node in graph.nodes:
        node.inputs = [sources.get(name, name) for name in node.inputs]
        if _is(node, "Identity") and node.outputs[0] not in fixed:
            sources[node.outputs[0]] = node.inputs[0]
        elif _is(node, "Identity") and node.inputs[0] in renamable:
            renamable.remove(node.inputs[0])
            renamed[node.inputs[0]] = node.outputs[0]
        else:
            renamable.update(name for name in node.outputs if name not in fixed)
            kept.append(node)
    for node in kept:
        node.inputs = [renamed.get(name, name) for name in node.inputs]
        node.outputs = [renamed.get(name, name) for name in node.outputs]
    graph.nodes = kept


def _fold_batch_norms(graph: Graph) -> None:
    values = Values(graph)
    producers: dict[str, Node] = {}
    kept = []
    for node in graph.nodes:
        producer = producers.get(node.inputs[0]) if _is(node, "BatchNormalization") else None
        if producer and values.uses[node.inputs[0]] == 1 and _fold(producer, node, values):
            node = producer
        else:
            kept.append(node)
        if _is(node, "Conv", "Gemm"):
            producers[node.outputs[0]] = node
    graph.nodes = kept


def _fold(node: Node, norm: Node, values: Values) -> bool:
    """Makes the Conv or Gemm `node` do the work of `norm` too, if it can."""
    training = norm.attributes.get("training_mode") or any(norm.outputs[1:])
    weight = values.weight(node)
    if training or weight is None or weight.ndim < 2:
        return False
    axis = 1 if node.op_type == "Gemm" and not node.attributes.get("transB") else 0
    channels = weight.shape[axis]
    bias = values.bias(node, weight.dtype)
    found = [values.floats(name) for name in norm.inputs[1:]]
    statistics = [v.astype(np.float64) for v in found if v is not None and v.shape == (channels,)]
    if len(statistics) != 4 or bias is None or bias.shape[-1:] not in ((), (1,), (channels,)):
        return False
    gain, shift, mean, variance = statistics
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + norm.attributes.get("epsilon", 1e-5))
        bias = bias.astype(np.float64) * node.attributes.get("beta", 1.0)
        bias = ((bias - mean) * scale + shift).astype(weight.dtype)
        scale = scale.astype(np.promote_types(weight.dtype, np.float32))
        scale = scale.reshape(channels, *[1] * (weight.ndim - axis - 1))
        weight = (weight * scale).astype(weight.dtype, copy=False)
    if not (np.isfinite(weight).all() and np.isfinite(bias).all()):  # as can happen in f16
        return False
    name = norm.outputs[0]
    node.inputs[1:] = [values.add(f"{name}/weight", weight), values.add(f"{name}/bias", bias)]
    node.outputs = [name]
    node.attributes.pop("beta", None)
    return True


@dataclass
class _Product(Product):
    """`nodes` compute their first input times `weight`, plus `bias`."""

    bias: NDArray[Any] | None


def _merge_products(graph: Graph) -> None:
    values = Values(graph)
    adds = {name: node for node in graph.nodes if _is(node, "Add") for name in node.inputs}
    groups: dict[object, list[_Product]] = {}
    for node in graph.nodes:
        if _is(node, "MatMul", "Gemm") and (product := _product(node, values, adds)):
            key = (node.inputs[0], product.weight.shape[0], product.weight.dtype)
            groups.setdefault(key, []).append(product)
    merge(graph, values, groups.values(), _merged)


def _product(node: Node, values: Values, adds: dict[str, Node]) -> _Product | None:
    weight, attributes = values.weight(node), node.attributes
    if weight is None or weight.ndim != 2 or weight.size == 0:
        return None
    if attributes.get("transA") or attributes.get("alpha", 1) != 1:
        return None
    weight = weight.T if attributes.get("transB") else weight
    columns = weight.shape[1]
    if any(node.inputs[2:]):
        bias = values.floats(node.inputs[2])
        if bias is None or bias.shape not in ((columns,), (1, columns)):
            return None
        plain = attributes.get("beta", 1) == 1 and bias.dtype == weight.dtype
        return _Product([node], weight, bias.reshape(columns)) if plain else None
    if values.uses[node.outputs[0]] == 1 and (add := adds.get(node.outputs[0])):
        bias = values.floats(add.inputs[add.inputs[0] == node.outputs[0]])
        if bias is not None and bias.shape == (columns,) and bias.dtype == weight.dtype:
            return _Product([node, add], weight, bias)
    return _Product([node], weight, None)


def _merged(group: list[_Product], values: Values, stem: str) -> list[Node]:
    """The new nodes keep the old ones' opset, so that a subgraph can still be written as ONNX."""
    first = group[0].nodes[0]
    sizes = [product.weight.shape[1] for product in group]

    def step(op_type: str, source: str, role: str, constant: NDArray[Any]) -> Node:
        inputs = [source, values.add(f"{stem}_{role}", constant)]
        return Node(op_type, inputs, [values.fresh(f"{stem}_{op_type}")], opset=first.opset)

    weight = np.concatenate([product.weight for product in group], axis=1)
    nodes = [step("MatMul", first.inputs[0], "weight", weight)]
    if any(product.bias is not None for product in group):
        biases = [  # adding -0.0 changes no value, not even a zero's sign
            np.full(size, -0.0, weight.dtype) if product.bias is None else product.bias
            for product, size in zip(group, sizes, strict=True)
        ]
        nodes.append(step("Add", nodes[-1].outputs[0], "bias", np.concatenate(biases)))
    return nodes
