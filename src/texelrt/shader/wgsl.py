"""Writes the shader IR as WGSL for WebGPU."""

from __future__ import annotations

import math
from collections.abc import Iterator

from texelrt.pauses import pause
from texelrt.shader.algebra import operands_to_hide
from texelrt.shader.ir import INFIX, Memory, Shader, Value, vector_type, walk, width

_FUNCTIONS = {"rsqrt": "inverseSqrt", "unpack_half": "unpack2x16float"} | {
    name: name
    for name in "abs ceil cos exp exp2 floor fma log log2 max min round sin sqrt trunc".split()  # noqa: SIM905
}
# The builtin, its type, and the component.
_BUILTINS = {
    "group_x": ("workgroup_id", "vec3<u32>", ".x"),
    "group_y": ("workgroup_id", "vec3<u32>", ".y"),
    "groups_x": ("num_workgroups", "vec3<u32>", ".x"),
    "local_index": ("local_invocation_index", "u32", ""),
    "subgroup": ("subgroup_id", "u32", ""),
    "subgroup_size": ("subgroup_size", "u32", ""),
    "lane": ("subgroup_invocation_id", "u32", ""),
}


def write(shader: Shader) -> str:
    return "\n".join(_Writer(shader).lines())


def _type(name: str) -> str:
    return name if width(name) == 1 else f"vec{width(name)}<{name[:3]}>"


def _words_moved(access: Value) -> int:
    return width(access.type if access.op == "load" else access.args[-1].type)


class _Writer:
    """Every value is a `let`, constants too.

    That keeps arithmetic out of constant expressions, where overflow, infinity, NaN and division
    by zero are compile errors.
    """

    def __init__(self, shader: Shader) -> None:
        self.shader = shader
        self.names: dict[Value, str] = {}
        self.builtins: dict[str, str] = {}
        self.hidden = operands_to_hide(shader)
        # A binding has one element type. It is the narrowest access, since a store to a part of a
        # vector may rewrite the whole.
        self.words = dict.fromkeys(shader.bindings, 4)
        self.atomic = {value.data for value in walk(shader.body) if value.op == "atomic_max"}
        for value in walk(shader.body):
            if value.op in ("load", "store") and value.data in self.words:
                self.words[value.data] = min(self.words[value.data], _words_moved(value))

    def lines(self) -> Iterator[str]:
        shader = self.shader
        body = list(self.block(shader.body, "  "))
        vectors = max(1, -(-shader.uniforms // 4))
        yield f"@group(0) @binding(0) var<uniform> size: array<vec4<i32>, {vectors}>;"
        for at, memory in enumerate(shader.bindings, 1):
            access = "read_write" if memory.writable else "read"
            element = _type(vector_type("u32", self.words[memory]))
            array = f"array<{'atomic<u32>' if memory in self.atomic else element}>"
            yield f"@group(0) @binding({at}) var<storage, {access}> {memory.name}: {array};"
        for memory in shader.variables:
            if memory.space == "shared":
                yield f"var<workgroup> {memory.name}: array<{_type(memory.type)}, {memory.length}>;"
        inputs = ", ".join(f"@builtin({n}) {n}: {type}" for n, type in self.builtins.items())
        yield f"@compute @workgroup_size({shader.workgroup})\nfn main({inputs}) {{"
        for memory in shader.variables:
            if memory.space == "local":
                yield f"  var {memory.name}: {_type(memory.type)};"
        yield from body
        yield "}"

    def block(self, body: list[Value], indent: str) -> Iterator[str]:
        for value in body:
            pause()
            args = [self.operand(value, at) for at in range(len(value.args))]
            name = self.names[value] = f"v{len(self.names)}"
            if value.op == "loop" and value.data == "unrolled":
                yield from self.unrolled(value, indent)
                continue
            if value.op == "if":
                yield f"{indent}if {args[0]} {{"
            elif value.op == "loop":
                start, stop, step = args
                yield f"{indent}for (var {name} = {start}; {name} < {stop}; {name} += {step}) {{"
            elif value.op == "store":
                yield from (indent + line for line in self.store(value, *args))
            elif value.op == "atomic_max":
                yield f"{indent}atomicMax(&{value.data.name}[{args[0]}], {args[1]});"
            elif value.op == "barrier":
                yield f"{indent}workgroupBarrier();"
            else:
                yield f"{indent}let {name} = {self.expression(value, args)};"
            if value.body is not None:
                yield from self.block(value.body, indent + "  ")
                yield indent + "}"

    def unrolled(self, loop: Value, indent: str) -> Iterator[str]:
        """WGSL has no way to ask for it."""
        assert loop.body is not None
        body = list(self.block(loop.body, indent + "  "))
        for turn in range(*(arg.data for arg in loop.args)):
            yield f"{indent}{{ let {self.names[loop]} = i32({turn});"
            yield from body
            yield indent + "}"

    def operand(self, value: Value, at: int) -> str:
        name = self.names[value.args[at]]
        return self.opaque_float(f"bitcast<u32>({name})") if (value, at) in self.hidden else name

    def opaque_float(self, bits: str) -> str:
        """The float with these bits. A driver cannot see that every grid is one workgroup deep."""
        self.builtins["workgroup_id"] = "vec3<u32>"
        return f"bitcast<f32>({bits} + workgroup_id.z)"

    def expression(self, value: Value, args: list[str]) -> str:
        if value.op in _FUNCTIONS:
            return f"{_FUNCTIONS[value.op]}({', '.join(args)})"
        method = getattr(self, f"write_{value.op}", None)
        return str(method(value, *args)) if method else f"{args[0]} {INFIX[value.op]} {args[1]}"

    def write_const(self, value: Value) -> str:
        if value.type == "bool":
            return str(value.data).lower()
        if value.type != "f32":
            return f"{value.type}({value.data})"
        if math.isfinite(value.number):
            return f"{value.number!r}f"
        # Drivers assume that all floats are finite, and make nonsense of any that they can see is
        # not.
        return self.opaque_float(f"{value.data:#x}u")

    def write_uniform(self, value: Value) -> str:
        return f"size[{value.data // 4}].{'xyzw'[value.data % 4]}"

    def write_builtin(self, value: Value) -> str:
        name, type, component = _BUILTINS[value.data]
        self.builtins[name] = type
        return f"i32({name}{component})"

    def write_xor(self, value: Value, a: str, b: str) -> str:
        return f"{a} {'!=' if value.type == 'bool' else '^'} {b}"

    def write_not(self, value: Value, operand: str) -> str:
        return f"{'!' if value.type == 'bool' else '~'}{operand}"

    def write_neg(self, value: Value, operand: str) -> str:
        return f"-{operand}"

    def write_shl(self, value: Value, operand: str, count: str) -> str:
        literal = value.args[1].op == "const"
        count = f"{value.args[1].data % 32}u" if literal else f"u32({count})"
        return f"{operand} {INFIX[value.op]} {count}"

    write_shr = write_shl

    def write_div(self, value: Value, a: str, b: str) -> str:
        # naga refuses an integer's division by a zero that it can see, even through a `let`.
        return f"{a} / {b}" if value.type == "f32" or not _is_zero(value.args[1]) else a

    def write_udiv(self, value: Value, a: str, b: str) -> str:
        sign = "/" if value.op == "udiv" else "%"
        return f"{value.type}(u32({a}) {sign} u32({b}))"

    write_urem = write_udiv

    def write_select(self, value: Value, condition: str, then: str, otherwise: str) -> str:
        return f"select({otherwise}, {then}, {condition})"

    def write_cast(self, value: Value, *operands: str) -> str:
        return f"{_type(value.type)}({', '.join(operands)})"

    write_vector = write_cast

    def write_bitcast(self, value: Value, operand: str) -> str:
        return f"bitcast<{_type(value.type)}>({operand})"

    def write_extract(self, value: Value, vector: str) -> str:
        return f"{vector}.{'xyzw'[value.data]}"

    def write_pack_half(self, value: Value, low: str, high: str) -> str:
        return f"pack2x16float(vec2({low}, {high}))"

    def write_shuffle_xor(self, value: Value, word: str) -> str:
        return f"subgroupShuffleXor({word}, {value.data}u)"

    def places(self, access: Value, index: str = "") -> list[str]:
        """The elements that a load or a store covers."""
        memory: Memory = access.data
        if memory.space == "local":
            return [memory.name]
        count = _words_moved(access) // self.words[memory] if memory in self.words else 1
        if count == 1:
            return [f"{memory.name}[{index}]"]
        return [f"{memory.name}[{index} * {count} + {at}]" for at in range(count)]

    def write_load(self, value: Value, *index: str) -> str:
        places = self.places(value, *index)
        return places[0] if len(places) == 1 else self.write_vector(value, *places)

    def store(self, value: Value, *args: str) -> list[str]:
        places = self.places(value, *args[:-1])
        if len(places) == 1:
            return [f"{places[0]} = {args[-1]};"]
        each = self.words[value.data]
        return [
            f"{place} = {args[-1]}.{'xyzw'[at * each : (at + 1) * each]};"
            for at, place in enumerate(places)
        ]


def _is_zero(value: Value) -> bool:
    return value.op == "const" and value.data == 0
