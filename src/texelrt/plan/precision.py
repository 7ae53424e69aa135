"""Decides which tensors may be rounded to halves, and which products may round their factors.

Ops state needs, and `assign` carries them back to all that they depend on. A range that is too
large for halves goes the other way, from where a run saw it.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from texelrt.kernels.kernel import Capabilities
from texelrt.plan.codes import is_code
from texelrt.plan.drafts import is_free
from texelrt.plan.folding import array_key
from texelrt.primitives.expr import Expr, Lookup
from texelrt.primitives.tensor import Contraction, Map, Need, Primitive, Tensor
from texelrt.primitives.types import FLOAT16, Array
from texelrt.primitives.walk import ancestors, nodes, reads

_HALF = np.finfo(np.float16)


@dataclass
class Precision:
    """What a session asks for, and what it has learnt. Nodes go by their labels."""

    half: bool = False  # whether floats may be halves though their type is wider
    large_results: set[str] = field(default_factory=set)
    large_factors: set[str] = field(default_factory=set)
    gave_up: bool = False  # on halves altogether
    _weights: dict[Hashable, tuple[bool, Array]] = field(default_factory=dict)

    def allows(self, tensor: Tensor) -> bool:
        narrow = tensor.dtype == FLOAT16 or (self.half and tensor.type == "f32")
        return narrow and not self.gave_up

    def holds(self, weight: Array) -> bool:
        """Whether halves keep a constant's largest value, and its digits."""
        if weight.dtype == FLOAT16:
            return True
        key = array_key(weight)
        if key not in self._weights:
            largest = float(np.maximum(weight.max(), -weight.min()))
            self._weights[key] = largest == 0 or float(_HALF.tiny) <= largest <= 65504, weight
        return self._weights[key][0]


class _Graph:
    def __init__(self, outputs: Sequence[Tensor]) -> None:
        computed = {t: t.source for t in ancestors(outputs) if isinstance(t.source, Primitive)}
        self.exprs = {tensor: nodes(source.exprs) for tensor, source in computed.items()}
        self.sources = {
            tensor: [expr.data for expr in exprs if expr.op == "load"]
            for tensor, exprs in self.exprs.items()
        }
        self.products = {t: s for t, s in computed.items() if isinstance(s, Contraction)}
        # Reductions, and what is computed from them alone.
        self.statistics: set[Tensor] = set()
        # What products and quantization have made, and all that follows from it.
        self.inexact: set[Tensor] = set()
        self.codes: set[Tensor] = set()  # floats that halves hold exactly
        for tensor, source in computed.items():
            if isinstance(source, Map) and self.sources[tensor] and self.are_codes(source):
                self.codes.add(tensor)
            given = [other for other in self.sources[tensor] if other.array is None]
            reduces = any(expr.binds for expr in self.exprs[tensor])
            if isinstance(source, Map) and (reduces or (given and self.statistics >= set(given))):
                self.statistics.add(tensor)
            if not isinstance(source, Map) or source.decodes or self.follows_rounding(tensor):
                self.inexact.add(tensor)

    def are_codes(self, source: Primitive) -> bool:
        return all(is_code(expr, self.codes) for expr in source.exprs)

    def follows_rounding(self, tensor: Tensor) -> bool:
        return not self.inexact.isdisjoint(self.sources[tensor])

    def is_copy(self, tensor: Tensor) -> bool:
        moves = ("load", "const", "masked", "select")
        return all(expr.type != "f32" or expr.op in moves for expr in self.exprs[tensor])

    def is_cheap(self, tensor: Tensor) -> bool:
        """Whether a product that reads it would compute it on the way, or read its parts."""
        is_joined = isinstance(tensor.source, Map) and tensor.source.joins is not None
        return is_joined or all(map(is_free, self.exprs[tensor]))

    def is_sum(self, tensor: Tensor) -> bool:
        return any(expr.op == "reduce" and expr.data == "add" for expr in self.exprs[tensor])


def assign(outputs: Sequence[Tensor], precision: Precision, capabilities: Capabilities) -> None:
    """Sets each tensor's `may_be_half`, and each product's `halves`."""
    graph = _Graph(outputs)
    for tensor in outputs:
        if tensor.dtype != FLOAT16:
            _raise(tensor, Need.DECISION if tensor.type == "bool" else Need.ITSELF)
    for tensor in reversed(graph.exprs):
        _carry_back(graph, tensor)
    large, activations = _large(graph, precision), _activations(graph)
    for tensor, product in graph.products.items():
        wide = tensor.need == Need.ANGLE or not large.isdisjoint(graph.sources[tensor])
        flagged = tensor.origin and tensor.origin.label in precision.large_factors
        may_round = precision.allows(tensor) and not (wide or flagged or product.exact)
        loses_nothing = capabilities.exact_sums and graph.are_codes(product)
        product.halves = bool(capabilities.matrix) and (may_round or loses_nothing)
    for tensor in activations - large:
        tensor.may_be_half = tensor.need == Need.NONE and precision.allows(tensor)
    for tensor in activations & graph.codes:
        tensor.may_be_half = True
    for tensor in filter(lambda tensor: graph.are_codes(graph.products[tensor]), graph.products):
        tensor.may_be_half = False  # such sums are far beyond a half's range
    for tensor in outputs:
        tensor.may_be_half = precision.half and tensor.dtype == FLOAT16


def _raise(tensor: Tensor, need: Need) -> None:
    tensor.need = max(tensor.need, need)


def _carry_back(graph: _Graph, tensor: Tensor) -> None:
    need = tensor.need if tensor.type in ("f32", "bool") else max(tensor.need, Need.DECISION)
    if tensor in graph.products:
        if need == Need.DECISION and not graph.follows_rounding(tensor):
            need = tensor.need = Need.ANGLE
        carries = need == Need.ANGLE
    else:
        carries = need > Need.ITSELF or graph.is_copy(tensor)
    for source in graph.sources[tensor] if carries else ():
        _raise(source, need)
    for source in reads(_indices_from_data(graph.exprs[tensor])):
        _raise(source, Need.DECISION)


def _indices_from_data(exprs: Sequence[Expr]) -> list[Expr]:
    leaves = (leaf for expr in exprs for index in expr.indices for leaf in index.leaves())
    return [leaf.value for leaf in leaves if isinstance(leaf, Lookup)]


def _activations(graph: _Graph) -> set[Tensor]:
    """What products read and make, and plain functions of that. Masks and statistics are not."""
    factors: set[Tensor] = set()
    used: set[Tensor] = set()  # other than as the terms of a sum
    for tensor in reversed(graph.exprs):
        if tensor in graph.products or (tensor in factors and graph.is_cheap(tensor)):
            factors.update(graph.sources[tensor])
        if not (graph.is_sum(tensor) or (tensor not in used and graph.is_copy(tensor))):
            used.update(graph.sources[tensor])
    found: set[Tensor] = set()
    for tensor, sources in graph.sources.items():
        # What is only summed, such as a square, may need twice the range of an activation.
        plain = tensor in used and tensor not in graph.statistics
        if tensor in graph.products or tensor in factors or (plain and found.intersection(sources)):
            found.add(tensor)
    return found | factors


def _large(graph: _Graph, precision: Precision) -> set[Tensor]:
    """What a run saw overflow, and all that follows from it up to the next normalization."""
    large: set[Tensor] = set()
    for tensor, sources in graph.sources.items():
        normalizes = tensor not in graph.statistics and not graph.statistics.isdisjoint(sources)
        inherits = not large.isdisjoint(sources) and (tensor in graph.products or not normalizes)
        if inherits or (tensor.origin and tensor.origin.label in precision.large_results):
            large.add(tensor)
    return large
