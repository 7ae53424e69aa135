"""Records ops on stand-ins as the same `Graph` that the ONNX reader makes."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from texelrt.errors import InputError
from texelrt.graph.model import Graph, Node, Port
from texelrt.ops.table import PRIVATE
from texelrt.plan.folding import array_key
from texelrt.primitives.types import BOOL, INT64, Array, DType
from texelrt.sizes.size import Dim, Scope, Size, hint
from texelrt.tensors.held import Held, host_array, wrap
from texelrt.tensors.integers import TracedInt
from texelrt.tensors.operators import OPSET, Operator, attribute_key, checked_node
from texelrt.tensors.shapes import Kind, Shapes, Unknown
from texelrt.tensors.stateful import Stateful

if TYPE_CHECKING:
    from texelrt.tensors.tensor import Tensor

current: ContextVar[Trace | None] = ContextVar("texelrt.jit", default=None)

_SMALL_BYTES = 16384


class Traced:
    """What a tensor holds while it is traced: the name of a value of the graph."""

    __slots__ = ("dtype", "kind", "name", "shape", "trace")

    def __init__(self, trace: Trace, name: str, kind: Kind, shape: tuple[Any, ...]) -> None:
        self.trace, self.name, self.kind = trace, name, kind
        self.shape, self.dtype = shape, kind.dtype

    def numpy(self) -> NoReturn:
        if self.trace is not current.get():
            raise escaped()
        raise InputError(
            "a tensor has no values while texelrt.jit traces its function; return the tensor and "
            "read it outside, choose with where() instead of `if`, and use texelrt.numpy's "
            "functions instead of NumPy's"
        )


def escaped() -> InputError:
    return InputError(
        "this value was made while texelrt.jit traced a function, and has no meaning outside "
        "that call; return it from the function, or keep it in a texelrt.State"
    )


class Captured:
    """The arrays that a function closes over. All its traces get the same ones."""

    def __init__(self) -> None:
        self._converted: dict[Hashable, tuple[Array, Any]] = {}
        self.traces = itertools.count()  # numbers them, in the same way in every process

    def array(self, value: Held | Array) -> Array:
        data = value._held[0] if isinstance(value, Held) else value
        if isinstance(data, np.ndarray):
            if data.nbytes <= _SMALL_BYTES:  # perhaps a scratch array, which is about to change
                return np.array(data if isinstance(value, Held) else host_array(data))
            if isinstance(value, Held) or (data.dtype.isnative and data.dtype != np.float64):
                return np.asarray(data)
        key = array_key(data) if isinstance(data, np.ndarray) else id(data)
        if key not in self._converted:
            array = host_array(data) if isinstance(data, np.ndarray) else data.numpy()
            self._converted[key] = array, data
        return self._converted[key][0]

    def clear(self) -> None:
        self._converted.clear()


class Trace:
    """One call of a function. The guards of `scope` say which other calls its graph serves."""

    def __init__(self, weights: Captured) -> None:
        self.graph, self.scope = Graph([], [], [], {}), Scope()
        self.shapes, self.weights = Shapes(), weights
        self.fed: dict[str, Kind] = {}
        # The traces of one function share a graph in the end, so their names must differ.
        self._names = (
            f"{number}.{at}" for number in [next(weights.traces)] for at in itertools.count()
        )
        self._constants: dict[Hashable, str] = {}
        self._sizes: dict[int, TracedInt] = {}  # by id, since comparing sizes records guards
        self._checked: dict[Hashable, dict[str, Any]] = {}
        # By the id of each state: itself, and the names of its first and its present contents.
        self.states: dict[int, tuple[Stateful, str, str]] = {}
        self.in_place = True  # whether writes may change the states' memory
        self._writes: list[Node] = []

    def input(self, dims: Sequence[Dim], dtype: DType) -> Tensor:
        """A tensor that each run feeds, under the name that is now the last of `fed`."""
        name = next(self._names)
        self.fed[name] = Kind(tuple(dims), dtype)
        return self._tensor(name, self.fed[name])

    def integer(self, symbol: Dim, numpy_type: DType | None) -> Any:
        """An int argument, which comes as the length of an input, and so is a size like any other.

        That length is one more than the int, since a size of 0 would need a plan of its own.
        """
        number: Any = self.input([symbol], BOOL).shape[0] - 1
        return TracedInt(self, number.dim, number.name, numpy_type=numpy_type)

    def record(
        self,
        operator: Operator,
        operands: Sequence[Held | Array | None],
        attributes: Mapping[str, Any],
        outputs: int,
    ) -> list[Tensor]:
        values = [("", None) if x is None else self.value(x) for x in operands]
        inputs, results = [name for name, _ in values], [next(self._names) for _ in range(outputs)]
        key = operator, outputs, *map(bool, inputs), *map(attribute_key, attributes.items())
        if key not in self._checked:
            self._checked[key] = checked_node(operator, inputs, attributes, results).attributes
        node = Node(
            operator.op_type, inputs, results, dict(self._checked[key]), "", operator.domain
        )
        node.opset = operator.opset
        kinds = self.shapes.of(node, [kind for _, kind in values])
        self.graph.nodes.append(node)
        return [self._tensor(name, kind) for name, kind in zip(results, kinds, strict=True)]

    def value(self, operand: Held | Array) -> tuple[str, Kind]:
        """Its name in the graph. What is not traced becomes a constant."""
        data: Any = operand._held[0] if isinstance(operand, Held) else operand
        if isinstance(data, Traced):
            if data.trace is not self:
                raise escaped()
            return data.name, data.kind
        array = self.weights.array(operand)
        return self._constant(array), Kind(array.shape, array.dtype, array)

    def vector(self, numbers: Sequence[Any]) -> Tensor:
        """Ints, of which some are traced, as a tensor."""
        name = self._node("Concat", *map(self._name_of, numbers), axis=0)
        dims = list(map(_dim, numbers))
        kind = Kind((len(dims),), INT64, np.array(dims, object))
        return wrap(Traced(self, name, kind, (len(dims),)))

    def read(self, state: Stateful) -> Tensor:
        name = self._node("Read", self._contents(state), domain=PRIVATE)
        return self._tensor(name, Kind(state.shape, state.dtype))

    def write(self, state: Stateful, rows: Tensor, starts: Sequence[Any]) -> None:
        places = self.value(self.vector(starts) if starts else np.zeros(0, np.int64))[0]
        inputs = self._contents(state), self.value(rows)[0], places
        name = self._node("Write", *inputs, domain=PRIVATE)
        self._writes.append(self.graph.nodes[-1])
        self.states[id(state)] = (*self.states[id(state)][:2], name)

    def finish_writes(self) -> None:
        for node in self._writes:
            node.attributes["in_place"] = int(self.in_place)

    def _contents(self, state: Stateful) -> str:
        if state._trace not in (None, self):
            raise escaped()
        if id(state) not in self.states:
            name = next(self._names)
            self.states[id(state)] = state, name, name
        return self.states[id(state)][2]

    def combine(self, op_type: str, a: TracedInt | int, b: TracedInt | int) -> str:
        return self._node(op_type, self._name_of(a), self._name_of(b))

    def output(self, operand: Held | Array) -> str:
        name = self._node("Identity", self.value(operand)[0])
        self.graph.outputs.append(Port(name))
        return name

    def _name_of(self, number: TracedInt | int) -> str:
        if not isinstance(number, TracedInt):
            return self._constant(np.array([number], np.int64))
        if number.recorder is not self or current.get() is not self:
            raise escaped()
        return number.name

    def _constant(self, array: Array) -> str:
        key = array_key(array)
        if key not in self._constants:
            self._constants[key] = next(self._names)
            view = self.graph.constants[self._constants[key]] = array.view()
            view.flags.writeable = False
        return self._constants[key]

    def _node(self, op_type: str, *inputs: str, domain: str = "", **attributes: Any) -> str:
        name = next(self._names)
        self.graph.nodes.append(Node(op_type, list(inputs), [name], attributes, "", domain, OPSET))
        return name

    def _tensor(self, name: str, kind: Kind) -> Tensor:
        def size(axis: int, dim: Any) -> TracedInt | int:
            if not isinstance(dim, Size | Unknown):
                return int(dim)
            if id(dim) in self._sizes:
                return self._sizes[id(dim)]
            length = self._node("Shape", name, start=axis, end=axis + 1)
            unknown = isinstance(dim, Unknown)
            number = TracedInt(self, dim, length, unknown)
            return number if unknown else self._sizes.setdefault(id(dim), number)

        return wrap(Traced(self, name, kind, tuple(itertools.starmap(size, enumerate(kind.dims)))))


def _dim(number: Any) -> Dim:
    if not isinstance(number, TracedInt):
        return int(number)
    return Unknown(hint(number.dim)) if number.unknown else number.dim
