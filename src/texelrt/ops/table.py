"""The op table, and what a lowering is given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

from texelrt.errors import ModelError
from texelrt.graph.model import Graph, Node
from texelrt.primitives.loops import Body
from texelrt.primitives.tensor import Tensor
from texelrt.primitives.types import Array
from texelrt.sizes.formula import Formula
from texelrt.sizes.size import Dim, Size, fits

# Called with the `Call` and the node's inputs, where an omitted one is None.
Lowering: TypeAlias = Callable[..., "Tensor | Sequence[Tensor | None]"]
_L = TypeVar("_L", bound=Lowering)
_REQUIRED = object()


@dataclass(frozen=True)
class Op:
    lower: Lowering
    word: str  # what it adds to a shader's key


OPS: dict[tuple[str, str], Op] = {}
PRIVATE = "\0texelrt"  # the domain of the ops that no model can name


def op(*names: str, domain: str = "", word: str = "{}") -> Callable[[_L], _L]:
    """Registers a lowering. It raises UnsupportedError for a form that it leaves to the host."""

    def register(lower: _L) -> _L:
        for name in names:
            assert (domain, name) not in OPS, name
            OPS[domain, name] = Op(lower, word.format(name.lower()))
        return lower

    return register


class Tracing(Protocol):
    """What the runtime does for a lowering."""

    memo: dict[Any, Any]  # for tensors that several nodes of a stage would each make alike
    has_teams: bool  # whether invocations can share a reduction, as fragments cannot

    def contents(self, tensor: Tensor, from_data: bool) -> Array: ...

    def repeat(self, turns: Dim, first: Tensor, row_size: Dim, body: Body) -> Tensor | None:
        """The rows of a loop inside the plan, or None if this back end's plans cannot hold it."""

    def draw(self, seeded: Node | None) -> tuple[Tensor, int]: ...

    def inline(self, graph: Graph, inputs: Sequence[Tensor | None]) -> list[Tensor | None]: ...


def _dim(value: Any) -> Dim:
    return value if isinstance(value, Size) and fits(value) else int(value)


class Call:
    """One node, as its lowering sees it."""

    def __init__(self, node: Node, word: str, tracing: Tracing) -> None:
        self.node, self.word, self.tracing = node, word, tracing
        self.op_type, self.opset, self.label = node.op_type, node.opset, node.label

    def attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        value = self.node.attributes.get(name, default)
        if value is _REQUIRED:
            raise ModelError(f"the attribute {name!r} is missing")
        return value

    def wants(self, output: int) -> bool:
        return output < len(self.node.outputs) and bool(self.node.outputs[output])

    def dims(self, tensor: Tensor) -> list[Dim]:
        """The values of a small integer tensor, symbolic where they change between runs.

        If only the device knows them, the stage ends here, and the lowering is called again once
        they are read back. So ask in the same order each time.
        """
        values = self.tracing.contents(tensor, from_data=False).flat
        return list(map(_dim, values))

    def ints(self, tensor: Tensor) -> list[int]:
        """Like `dims`, but each other value needs a plan of its own."""
        return list(map(int, self.dims(tensor)))

    def floats(self, tensor: Tensor) -> list[float]:
        return [float(value) for value in self.tracing.contents(tensor, from_data=False).flat]

    def reals(self, tensor: Tensor) -> list[float | Formula]:
        """Like `floats`, but one that changes between runs is a formula."""
        values = self.tracing.contents(tensor, from_data=False).flat
        return [value if isinstance(value, Formula) else float(value) for value in values]

    def count(self, tensor: Tensor) -> Dim:
        """A size that data decides. The device computes it, and it is read back."""
        (value,) = self.tracing.contents(tensor, from_data=True).flat
        return _dim(value)

    def axes(self, given: Tensor | None) -> list[int] | None:
        """`axes` as an input, or as the attribute that it was in older opsets."""
        return self.ints(given) if given is not None else self.attribute("axes", None)
