"""The shader IR: typed values in static single assignment, inside structured control flow.

A type is `bool`, `i32`, `u32` or `f32`, a vector such as `u32x4`, or a cooperative matrix such as
`matrix:a:16:16` (its use is `a` or `b` in f16, `sum` in f32, or `half`, a sum in f16). Arithmetic
is on scalars: vectors exist only to move data. The ops are:

| op | args | data |
|---|---|---|
| `const` | | the number; the bits, for a float |
| `uniform` | | which i32 of the uniform block |
| `builtin` | | `group_x`, `group_y`, `groups_x`, `local_index` |
| `builtin`, with subgroups | | `subgroup`, `subgroup_size` or `lane` |
| `builtin`, in a fragment shader | | `fragment_x` or `fragment_y`, in whole texels |
| those of `primitives.scalar`, `select`, `cast`, `bitcast` | operands | |
| `udiv`, `urem` | two i32, taken as unsigned | |
| `vector`; `extract` | scalars; a vector | ; the component |
| `pack_half`; `unpack_half` | two f32; a u32, giving `f32x2` | |
| `load`; `store` | index; index, value | a `Memory` |
| `fetch`, which gives a whole texel | an i32 for each dimension | a `Memory` |
| `store_texel` | x, y, z, a texel | a `Memory` |
| `packed_dim`, a specialization constant | | a `Memory` |
| `output`, which sets this fragment's texel; `discard` | a texel; | a `Memory`; |
| `atomic_max` | index, a u32 | a `Memory` that the shader does not otherwise use |
| `shuffle_xor` | a u32 | the lane mask |
| `any`, over the subgroup; `subgroup_barrier` | a bool; | |
| `matrix_of`, and `extract` to undo it | this invocation's components of a `sum` | |
| `matrix_of_words` | those of an `a` or a `b`, two to a word | |
| `matrix_length`: how many those are | a matrix | |
| `matrix_halves`, which gives a `half` | a `sum` | |
| `matrix_zero`; `matrix_multiply_add` | ; a, b, sum | |
| `matrix_load`; `matrix_store` | index, stride; and the matrix | a `Memory`, whether by columns |
| `store_word`, into a vector in shared memory | index, component, word | a `Memory` |
| `barrier` | | |
| `if` | condition | |
| `loop`, whose value is its counter | start, stop, step | `unrolled`, `rolled` or empty |
"""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from texelrt.pauses import pause

if TYPE_CHECKING:
    from texelrt.shader.builder import Builder


@dataclass(eq=False)
class Memory:
    """A buffer holds u32 words, and an index into it counts values of the type being moved.

    Shared memory is an array of `type`. A local is one variable, and takes no index.
    A texture has `length` dimensions, and each texel is four of `type`.
    """

    space: Literal["buffer", "texture", "shared", "local"]
    name: str
    type: str
    length: int = 0
    writable: bool = True
    # Of a 3D texture: the bits in a texel's component, and the value of its `packed_dim`.
    bits: int = 32
    packed: int | None = None


class Value:
    """One instruction, and its result."""

    __slots__ = ("args", "body", "builder", "data", "depth", "op", "type")

    def __init__(
        self, builder: Builder, op: str, type: str, args: tuple[Value, ...], data: Any, depth: int
    ) -> None:
        self.builder, self.op, self.type, self.args, self.data = builder, op, type, args, data
        self.depth = depth  # how many `if` and `loop` it is inside
        self.body: list[Value] | None = None

    @property
    def number(self) -> Any:
        """The Python value of a `const`."""
        if self.type == "f32":
            return struct.unpack("<f", struct.pack("<I", self.data))[0]
        return self.data

    def __add__(self, other: Value | float) -> Value:
        return self.builder.apply("add", self, other)

    def __sub__(self, other: Value | float) -> Value:
        return self.builder.apply("sub", self, other)

    def __mul__(self, other: Value | float) -> Value:
        return self.builder.apply("mul", self, other)

    def __truediv__(self, other: Value | float) -> Value:
        return self.builder.apply("div", self, other)

    def __floordiv__(self, other: Value | int) -> Value:
        return self.builder.apply("udiv", self, other)

    def __mod__(self, other: Value | int) -> Value:
        return self.builder.apply("urem", self, other)

    def __and__(self, other: Value | int) -> Value:
        return self.builder.apply("and", self, other)

    def __or__(self, other: Value | int) -> Value:
        return self.builder.apply("or", self, other)

    def __xor__(self, other: Value | int) -> Value:
        return self.builder.apply("xor", self, other)

    def __invert__(self) -> Value:
        return self.builder.apply("not", self)

    def __lshift__(self, other: Value | int) -> Value:
        return self.builder.apply("shl", self, other)

    def __rshift__(self, other: Value | int) -> Value:
        return self.builder.apply("shr", self, other)

    def __lt__(self, other: Value | float) -> Value:
        return self.builder.apply("lt", self, other)

    def __le__(self, other: Value | float) -> Value:
        return self.builder.apply("le", self, other)

    def __gt__(self, other: Value | float) -> Value:
        return self.builder.apply("lt", other, self)

    def __ge__(self, other: Value | float) -> Value:
        return self.builder.apply("le", other, self)

    def __getitem__(self, component: int) -> Value:
        return self.builder.extract(self, component)

    def eq(self, other: Value | float) -> Value:
        return self.builder.apply("eq", self, other)

    def cast(self, type: str) -> Value:
        return self if type == self.type else self.builder.pure("cast", type, (self,))

    def bitcast(self, type: str) -> Value:
        return self.builder.bitcast(self, type)


def width(type: str) -> int:
    return int(type[4:]) if type[3:4] == "x" else 1


def vector_type(scalar: str, count: int) -> str:
    return scalar if count == 1 else f"{scalar}x{count}"


def is_buffer_load(value: Value) -> bool:
    return value.op == "load" and value.data.space == "buffer" and not value.data.writable


def walk(body: list[Value]) -> Iterator[Value]:
    for value in body:
        yield value
        if value.body is not None:
            yield from walk(value.body)


@dataclass(eq=False)
class Shader:
    """The uniform block is binding 0, and `bindings` follow it in order."""

    words: str  # what it does, for people
    workgroup: int
    body: list[Value]
    bindings: list[Memory] = field(default_factory=list)
    variables: list[Memory] = field(default_factory=list)
    uniforms: int = 0
    subgroup: int = 0  # the size of full subgroups that it relies on, if any; see `Capabilities`

    @cached_property
    def text(self) -> str:
        """Source-like text that spells out everything in the shader."""
        lines = [f"// workgroup {self.workgroup}, subgroup {self.subgroup or 'any'}"]
        lines.append(f"uniform i32 size[{self.uniforms}];")
        for memory in self.bindings + self.variables:
            access = "" if memory.writable else "readonly "
            length = "" if memory.space == "local" else f"[{memory.length or ''}]"
            lines.append(f"{access}{memory.space} {memory.type} {memory.name}{length};")
            if memory.packed is not None:
                lines[-1] += f" // {memory.bits} bits, specialized to packed_dim {memory.packed}"
        return "\n".join([*lines, "main() {", *_Printer().block(self.body, "  "), "}"])

    @cached_property
    def key(self) -> str:
        return f"{self.words}_{hashlib.sha256(self.text.encode()).hexdigest()[:24]}"


INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^",
    "shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "eq": "==",
}  # fmt: skip


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Value, str] = {}

    def block(self, body: list[Value], indent: str) -> Iterator[str]:
        for value in body:
            pause()
            args = [self.names[arg] for arg in value.args]
            if value.op == "const":
                number = value.number
                exact = f"nan({value.data:#x})" if number != number else repr(number)
                self.names[value] = exact + "u" * (value.type == "u32")
            elif value.op in ("uniform", "builtin"):
                self.names[value] = f"size[{value.data}]" if value.op == "uniform" else value.data
            elif value.op == "extract":
                self.names[value] = f"{args[0]}[{value.data}]"
            else:
                self.names[value] = f"v{len(self.names)}"
                yield indent + self._statement(value, args)
            if value.body is not None:
                yield from self.block(value.body, indent + "  ")
                yield indent + "}"

    def _statement(self, value: Value, args: list[str]) -> str:
        name = self.names[value]
        if value.op == "if":
            return f"if ({args[0]}) {{"
        if value.op == "loop":
            steps = f"{name} = {args[0]}; {name} < {args[1]}; {name} += {args[2]}"
            return f"{value.data} for (i32 {steps}) {{".lstrip()
        if value.op in ("load", "store"):
            place = value.data.name + ("" if value.data.space == "local" else f"[{args[0]}]")
            return (
                f"{value.type} {name} = {place};"
                if value.op == "load"
                else f"{place} = {args[-1]};"
            )
        if value.op in INFIX:
            return f"{value.type} {name} = {args[0]} {INFIX[value.op]} {args[1]};"
        extras = value.data if isinstance(value.data, tuple) else (value.data,)
        args += [x.name if isinstance(x, Memory) else str(x) for x in extras if x is not None]
        call = f"{value.op}({', '.join(args)});"
        return call if value.type == "void" else f"{value.type} {name} = {call}"
