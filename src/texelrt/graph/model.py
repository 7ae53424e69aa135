"""An ONNX model as plain Python objects."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray


@dataclass(eq=False)
class Node:
    """One operator call. An empty name in `inputs` or `outputs` is an omitted optional value."""

    op_type: str
    inputs: list[str]
    outputs: list[str]
    # Strings are `str`, tensors are arrays, subgraphs are `Graph`, repeated values are lists.
    attributes: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    domain: str = ""  # "" for ai.onnx
    opset: int = 0  # the version that the model imports for `domain`
    # Names that this node's subgraphs read from the graphs around them.
    captures: list[str] = field(default_factory=list)

    @property
    def label(self) -> str:
        """How messages refer to this node."""
        name = self.name or next((output for output in self.outputs if output), "")
        return f"{self.op_type} {name!r}"


@dataclass(frozen=True)
class Port:
    """A declared input or output of a graph."""

    name: str
    type: str = ""  # as onnxruntime spells it: "tensor(float)", "seq(tensor(int64))"
    dtype: np.dtype[Any] | None = None  # None unless it is a tensor of a declared type
    # A size, the name of a size, or None for an unnamed one. None as a whole for an unknown rank.
    shape: tuple[int | str | None, ...] | None = None
    # What the file calls each size. An unnamed one may have such a word as "?".
    spellings: tuple[str, ...] = field(default=(), compare=False, repr=False)


@dataclass(eq=False)
class Graph:
    nodes: list[Node]  # in an order in which they can run; no Constant nodes
    inputs: list[Port]  # without those that have an initializer
    outputs: list[Port]
    constants: dict[str, NDArray[Any]]  # initializers and the values of Constant nodes
    # Inputs that have an initializer, which a feed may replace. Their values are in `constants`.
    optional_inputs: list[Port] = field(default_factory=list)


@dataclass(eq=False)
class Model:
    graph: Graph  # with model-local functions inlined
    opsets: dict[str, int]
    # The file's metadata: producer, graph name, metadata_props and so on, with no nodes or weights.
    header: onnx.ModelProto
    external_files: list[str] = field(default_factory=list)  # which its weights map
