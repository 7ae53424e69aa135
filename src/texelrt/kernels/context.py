"""A shader under construction: its bindings, its uniforms, and indices as shader values."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from texelrt.kernels.kernel import Capabilities, Dispatch
from texelrt.primitives.tensor import Tensor
from texelrt.shader.builder import Builder
from texelrt.shader.ir import Memory, Value
from texelrt.sizes.index import Atom, Division, Index, IndexLike, Var
from texelrt.sizes.size import Dim, Size, ceil_div, constant_term, same, surely

_MAX_GROUPS = 65535  # along one axis of a grid


class _HeldVar(Var):
    """A variable whose value the shader has."""

    def __init__(self, value: Value, extent: Dim) -> None:
        super().__init__(extent)
        self.value = value


class ShaderContext:
    def __init__(self, capabilities: Capabilities, workgroup: int) -> None:
        self.capabilities = capabilities
        self.b = Builder(workgroup)
        self.grid: tuple[Dim, Dim] = (1, 1)
        # A reduction is written out up to so many, over all lanes. Their loads all take registers.
        self.unrolled_terms = 96 if capabilities.registers >= 64 else 16
        self.memories: dict[Tensor | None, Memory] = {}
        self._uniforms: dict[Dim, int] = {}
        self._errors: list[str] = []
        self._held: dict[tuple[Value, Dim], Index] = {}
        self._indices: dict[Index, Value] = {}

    def uniform(self, dim: Dim) -> Value:
        return self.b.pure(
            "uniform", "i32", data=self._uniforms.setdefault(dim, len(self._uniforms))
        )

    def size(self, dim: Dim) -> Value:
        return self.uniform(dim) if isinstance(dim, Size) else self.b.const(dim, "i32")

    def buffer(self, tensor: Tensor | None, writable: bool = False) -> Memory:
        if tensor not in self.memories:
            self.memories[tensor] = self.b.buffer(writable)
        # A kernel may read one part of a concatenation, and write another.
        self.memories[tensor].writable |= writable
        return self.memories[tensor]

    def texture(self, tensor: Tensor, writable: bool = False) -> Memory:
        if tensor not in self.memories:
            self.memories[tensor] = self.b.texture(writable)
        return self.memories[tensor]

    def hold(self, value: Value, extent: Dim) -> Index:
        """`value` as an index. The caller promises that it is in `range(extent)`."""
        if value.op == "const":
            return Index.of(value.data)
        if (value, extent) not in self._held:
            self._held[value, extent] = Index.of(_HeldVar(value, extent))
        return self._held[value, extent]

    def clamped(self, index: Index, extent: Dim) -> Index:
        """Work past the end repeats the last item, so that every invocation can go on."""
        if surely(extent - 1 - index.high):
            return index
        return self.hold(self.b.apply("min", self.index(index), self.size(extent - 1)), extent)

    def below(self, index: Index, extent: Dim) -> Value:
        if surely(extent - 1 - index.high):
            return self.b.const(True, "bool")
        return self.index(index) < self.size(extent)

    def index(self, index: IndexLike) -> Value:
        """Sums the terms from the outermost block inward, so that loops hoist what they can."""
        index = Index.of(index)
        if index not in self._indices:
            literal = constant_term(index.constant)
            terms = [self._atom(atom) * self.size(factor) for atom, factor in index.terms.items()]
            total = self.size(index.constant - literal)
            for term in sorted(terms, key=lambda value: value.depth):
                total += term
            self._indices[index] = total + literal
        return self._indices[index]

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, _HeldVar):
            return atom.value
        assert isinstance(atom, Division), "an index has a variable that no schedule bound"
        top, bottom = self.index(atom.top), self.size(atom.bottom)
        return top - top // bottom * bottom if atom.remainder else top // bottom

    def thread(self) -> Index:
        """This invocation's place in its workgroup."""
        b = self.b
        if b.subgroup and self.capabilities.subgroups_vary:
            # A larger subgroup serves as several of the size that the kernel counts on.
            first = b.builtin("subgroup") * b.builtin("subgroup_size")
            return self.hold(first + b.builtin("lane"), b.workgroup)
        if b.subgroup:
            # Nothing ties subgroups to the local index, so count by subgroups.
            subgroup = self.hold(b.builtin("subgroup"), b.workgroup // b.subgroup)
            return subgroup * b.subgroup + self.hold(b.builtin("lane"), b.subgroup)
        return self.hold(b.builtin("local_index"), b.workgroup)

    def use_subgroups(self) -> None:
        size = self.capabilities.subgroup
        self.b.subgroup = size if size and self.b.workgroup % size == 0 else 0

    def launch(self, count: Dim) -> Value:
        """Asks for at least `count` workgroups, and gives this one's number."""
        height = ceil_div(count, _MAX_GROUPS)
        self.grid = (ceil_div(count, height), height)
        b = self.b
        return b.builtin("group_y") * b.builtin("groups_x") + b.builtin("group_x")

    @contextmanager
    def workgroups(self, count: Dim) -> Iterator[Index]:
        """Runs the block in exactly `count` workgroups."""
        group = self.launch(count)
        if same(self.grid[1], 1):
            yield self.hold(self.b.builtin("group_x"), count)
        else:
            with self.b.when(group < self.size(count)), self.b.without_leaving():
                yield self.hold(group, count)

    @contextmanager
    def branch(self, condition: Value) -> Iterator[None]:
        """For whole workgroups. What the block computes stays in it, so the others skip that."""
        before = dict(self._indices)
        with self.b.when(condition), self.b.without_leaving():
            yield
        self._indices = before

    def fail_if(self, condition: Value, message: str) -> None:
        if message not in self._errors:
            self._errors.append(message)
        code = self.b.const(self._errors.index(message) + 1, "u32")
        with self.b.when(condition):
            self.b.store(self.buffer(None, writable=True), self.b.const(0, "i32"), code)

    def finish(self, words: str) -> Dispatch:
        shader = self.b.finish(words, len(self._uniforms))
        return Dispatch(shader, list(self.memories), list(self._uniforms), self.grid, self._errors)
