"""Builds shaders. It shares equal values, hoists them out of loops, and drops unused ones."""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from texelrt.pauses import pause
from texelrt.shader.ir import Memory, Shader, Value, vector_type, width

_COMPARISONS = ("lt", "le", "eq")
_INTEGER_FOLDS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "min": min, "max": max,
    "and": operator.and_, "or": operator.or_, "xor": operator.xor,
    "lt": operator.lt, "le": operator.le, "eq": operator.eq,
    "shl": lambda a, b: a << b % 32, "shr": lambda a, b: a >> b % 32,
}  # fmt: skip


class Variable:
    def __init__(self, builder: Builder, memory: Memory) -> None:
        self._builder, self._memory = builder, memory

    def get(self) -> Value:
        return self._builder.effect("load", self._memory.type, (), self._memory)

    def set(self, value: Value) -> None:
        self._builder.effect("store", "void", (value,), self._memory)


class Builder:
    def __init__(self, workgroup: int) -> None:
        self.workgroup = workgroup
        self.subgroup = 0
        self.bindings: list[Memory] = []
        self._variables: list[Memory] = []
        self._blocks: list[list[Value]] = [[]]
        self._known: list[dict[tuple[Any, ...], Value]] = [{}]
        self._floor = 0  # the outermost block that takes new computations

    def pure(self, op: str, type: str, args: tuple[Value, ...] = (), data: Any = None) -> Value:
        """A value that is safe to compute anywhere. It goes in the outermost block that it can."""
        depth = max([arg.depth for arg in args], default=0)
        key = (op, type, args, data)
        if args and depth < self._floor and key not in self._known[depth]:
            depth = self._floor
        value = self._known[depth].get(key)
        if value is None:
            value = self._known[depth][key] = Value(self, op, type, args, data, depth)
            self._blocks[depth].append(value)
        return value

    @contextmanager
    def without_leaving(self) -> Iterator[None]:
        """Nothing is hoisted out of the current block, which must hold the rest of the shader.

        What its last lines need would otherwise keep registers all through its loops.
        """
        self._floor = len(self._blocks) - 1
        yield
        self._floor = 0

    def effect(self, op: str, type: str, args: tuple[Value, ...] = (), data: Any = None) -> Value:
        """An instruction that stays where it is written."""
        pause()
        value = Value(self, op, type, args, data, len(self._blocks) - 1)
        self._blocks[-1].append(value)
        return value

    def read(self, op: str, type: str, args: tuple[Value, ...], data: Any) -> Value:
        """A read of something that the shader never changes: shared, but not hoisted."""
        key = (op, type, args, data)
        for known in self._known:
            if key in known:
                return known[key]
        value = self._known[-1][key] = self.effect(op, type, args, data)
        return value

    def const(self, number: Any, type: str) -> Value:
        if type == "f32":
            number = struct.unpack("<I", struct.pack("<f", number))[0]
        elif type == "bool":
            number = bool(number)
        else:
            number = (number + 2**31) % 2**32 - 2**31 if type == "i32" else number % 2**32
        return self.pure("const", type, data=number)

    def value(self, number: Value | float, type: str = "i32") -> Value:
        return number if isinstance(number, Value) else self.const(number, type)

    def builtin(self, name: str) -> Value:
        return self.pure("builtin", "i32", data=name)

    def apply(self, op: str, *operands: Value | float) -> Value:
        type = next(x.type for x in operands if isinstance(x, Value))
        args = tuple([x if isinstance(x, Value) else self.const(x, type) for x in operands])
        assert args[-1].type == args[0].type, (op, args[0].type, args[-1].type)
        result = "bool" if op in _COMPARISONS else type
        if len(args) == 2 and type != "f32" and "const" in (args[0].op, args[1].op):
            simpler = self._simplified(op, result, args[0], args[1])
            if simpler is not None:
                return simpler
        if op in ("and", "or") and args[0] is args[1]:
            return args[0]
        return self.pure(op, result, args)

    def _simplified(self, op: str, type: str, a: Value, b: Value) -> Value | None:
        if a.op == b.op and op in _INTEGER_FOLDS:
            return self.const(_INTEGER_FOLDS[op](a.data, b.data), type)
        if b.op != "const":
            return self._simplified(op, type, b, a) if op in ("add", "mul", "and", "or") else None
        if b.data == 0 and op in ("add", "sub", "or", "xor", "shl", "shr"):
            return a
        if b.data == 0 and op in ("mul", "and"):
            return b
        if b.data == 1 and (op in ("mul", "udiv") or (op == "and" and type == "bool")):
            return a
        return None

    def accumulate(self, total: Value, term: Value) -> Value:
        """One step of a sum of floats. A term that is a product makes it one instruction."""
        if term.op == "mul":
            return self.apply("fma", *term.args, total)
        if term.op == "select" and term.args[1].op in ("mul", "select"):
            condition, then, otherwise = term.args
            if otherwise.op == "const" and otherwise.data == 0:
                return self.select(condition, self.accumulate(total, then), total)
        return total + term

    def select(self, condition: Value, then: Value | float, otherwise: Value | float) -> Value:
        type = next((x.type for x in (then, otherwise) if isinstance(x, Value)), "i32")
        a, b = self.value(then, type), self.value(otherwise, type)
        if condition.op == "const":
            return a if condition.data else b
        return a if a is b else self.pure("select", type, (condition, a, b))

    def bitcast(self, value: Value, type: str) -> Value:
        if value.op == "bitcast":
            value = value.args[0]
        if value.type == type:
            return value
        if value.op == "const":
            bits = value.data % 2**32
            return self.pure("const", type, data=bits) if type == "f32" else self.const(bits, type)
        return self.pure("bitcast", type, (value,))

    def vector(self, parts: Sequence[Value]) -> Value:
        if len(parts) == 1:
            return parts[0]
        if parts[0].op == "extract" and width(parts[0].args[0].type) == len(parts):
            whole = parts[0].args[0]
            if all(
                p.op == "extract" and (p.args[0], p.data) == (whole, i) for i, p in enumerate(parts)
            ):
                return whole
        return self.pure("vector", vector_type(parts[0].type, len(parts)), tuple(parts))

    def extract(self, vector: Value, component: int) -> Value:
        if width(vector.type) == 1:
            return vector
        if vector.op == "vector":
            return vector.args[component]
        return self.pure("extract", vector.type[:3], (vector,), component)

    def unpack_half(self, word: Value) -> Value:
        return self.pure("unpack_half", "f32x2", (word,))

    def pack_half(self, low: Value, high: Value) -> Value:
        word = self.already_packed(low, high)
        return self.pure("pack_half", "u32", (low, high)) if word is None else word

    def already_packed(self, low: Value, high: Value) -> Value | None:
        """Halves that are only being moved need no trip through f32."""
        if low.op != high.op:
            return None
        if low.op == "const" and low.data == high.data == 0:
            return self.const(0, "u32")
        if low.op == "extract" and (low.data, high.data) == (0, 1) and low.args == high.args:
            return low.args[0].args[0] if low.args[0].op == "unpack_half" else None
        if low.op == "select" and low.args[0] is high.args[0]:
            a, b = (self.already_packed(low.args[i], high.args[i]) for i in (1, 2))
            return None if a is None or b is None else self.select(low.args[0], a, b)
        return None

    def buffer(self, writable: bool) -> Memory:
        name = f"{'out' if writable else 'in'}{len(self.bindings)}"
        self.bindings.append(Memory("buffer", name, "u32", writable=writable))
        return self.bindings[-1]

    def texture(self, writable: bool, type: str = "u32", dimensions: int = 2) -> Memory:
        name = f"{'out' if writable else 'in'}{len(self.bindings)}"
        self.bindings.append(Memory("texture", name, type, dimensions, writable))
        return self.bindings[-1]

    def shared(self, type: str, length: int) -> Memory:
        self._variables.append(Memory("shared", f"shared{len(self._variables)}", type, length))
        return self._variables[-1]

    def variable(self, start: Value) -> Variable:
        self._variables.append(Memory("local", f"local{len(self._variables)}", start.type))
        variable = Variable(self, self._variables[-1])
        variable.set(start)
        return variable

    def load(self, memory: Memory, index: Value, words: int = 1) -> Value:
        emit = self.effect if memory.writable else self.read
        return emit("load", vector_type(memory.type, words), (index,), memory)

    def store(self, memory: Memory, index: Value, value: Value) -> None:
        self.effect("store", "void", (index, value), memory)

    def fetch(self, texture: Memory, *coordinates: Value) -> Value:
        return self.read("fetch", vector_type(texture.type, 4), coordinates, texture)

    def barrier(self) -> None:
        """Orders shared memory. Every invocation of the workgroup must reach it."""
        self.effect("barrier", "void")

    @contextmanager
    def _nested(self, op: str, type: str, args: tuple[Value, ...], data: Any) -> Iterator[Value]:
        value = Value(self, op, type, args, data, len(self._blocks))
        self._blocks.append([])
        self._known.append({})
        yield value
        self._known.pop()
        value.body = self._blocks.pop()
        self._blocks[-1].append(value)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        if condition.op == "const" and condition.data:
            yield
        else:
            with self._nested("if", "void", (condition,), None):
                yield

    @contextmanager
    def loop(
        self, stop: Value | int, start: Value | int = 0, step: int = 1, hint: str = ""
    ) -> Iterator[Value]:
        """`hint` may ask that it be "unrolled", if its bounds are literal, or stay "rolled"."""
        if start == 0 and isinstance(stop, int) and 0 < stop <= step:
            yield self.const(0, "i32")
        else:
            args = (self.value(start), self.value(stop), self.value(step))
            with self._nested("loop", "i32", args, hint) as counter:
                yield counter

    def mark(self) -> int:
        """The present place in the innermost block, for `since` and `reorder`."""
        return len(self._blocks[-1])

    def since(self, mark: int) -> list[Value]:
        return self._blocks[-1][mark:]

    def reorder(self, mark: int, first: Iterable[Value]) -> None:
        """Brings values forward, each just after what it needs. Few drivers move code so far.

        The caller keeps effects in order, and a nested block after what it uses.
        """
        block, written = self._blocks[-1], self.since(mark)
        del block[mark:]
        waiting = set(written)

        def place(value: Value) -> None:
            if value in waiting:
                waiting.remove(value)
                for arg in value.args:
                    place(arg)
                block.append(value)

        for value in [*first, *written]:
            place(value)

    def finish(self, words: str, uniforms: int) -> Shader:
        body = _used(self._blocks[0], set())
        self._blocks, self._known = [], []  # values refer to their builder, which would be a cycle
        return Shader(
            words, self.workgroup, body, self.bindings, self._variables, uniforms, self.subgroup
        )


def _used(body: list[Value], needed: set[Value]) -> list[Value]:
    kept = []
    for value in reversed(body):
        if value.body is not None:
            value.body = _used(value.body, needed)
        if value in needed or value.body or (value.type == "void" and value.body is None):
            needed.update(value.args)
            kept.append(value)
    return kept[::-1]
