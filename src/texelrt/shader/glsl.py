"""Writes fragment shaders in GLSL ES 3.00, with nothing that WebGL 2 lacks, or in GLSL 3.30."""

from __future__ import annotations

from collections.abc import Iterator

from texelrt.shader.algebra import operands_to_hide
from texelrt.shader.ir import INFIX, Shader, Value, walk, width

UNIFORMS = "size"  # an array of ivec4
# A uniform that is never set, so it is 0 and no compiler can know it. NVIDIA's driver 580 crashes
# on a shader whose result it finds constant, such as `x - x`, reads zeros at `3 - x`, and gets
# some chains of `&&` and `||` wrong.
_ZERO = "zero"

_SCALARS = {"bool": "bool", "i32": "int", "u32": "uint", "f32": "float"}
_PREFIXES = {"i32": "i", "u32": "u", "f32": ""}
_FUNCTIONS = {"rsqrt": "inversesqrt", "round": "roundEven", "unpack_half": "unpackHalf2x16"}
_BITCASTS = {
    ("f32", "u32"): "floatBitsToUint",
    ("f32", "i32"): "floatBitsToInt",
    ("u32", "f32"): "uintBitsToFloat",
    ("i32", "f32"): "intBitsToFloat",
}
# The language leaves open how a negative quotient rounds.
_DIVIDE = """int divide(int a, int b) {
  int size = int((a < 0 ? 0u - uint(a) : uint(a)) / (b < 0 ? 0u - uint(b) : uint(b)));
  return (a < 0) == (b < 0) ? size : -size;
}"""


def vertex_source(es: bool = True) -> str:
    """One triangle that covers the viewport. It passes nothing on, so nothing is interpolated."""
    corner = "gl_VertexID == 1 ? 3.0 : -1.0, gl_VertexID == 2 ? 3.0 : -1.0"
    return f"{_version(es)}\nvoid main() {{ gl_Position = vec4({corner}, 0.0, 1.0); }}\n"


def fragment_source(shader: Shader, es: bool = True) -> str:
    ops = {(value.op, value.type) for value in walk(shader.body)}
    lines = [_version(es)]
    if not es and ops & {("pack_half", "u32"), ("unpack_half", "f32x2")}:
        lines.append("#extension GL_ARB_shading_language_packing : require")
    # Without these a phone may compute in 16 bits.
    lines += ["precision highp float;", "precision highp int;", f"uniform int {_ZERO};"]
    if shader.uniforms:
        lines.append(f"uniform ivec4 {UNIFORMS}[{-(-shader.uniforms // 4)}];")
    for at, memory in enumerate(shader.bindings):  # the targets come first
        prefix = _PREFIXES[memory.type]
        target = f"layout(location = {at}) out highp {prefix}vec4"
        kind = target if memory.writable else f"uniform highp {prefix}sampler2D"
        lines.append(f"{kind} {memory.name};")
    lines += [_DIVIDE] * (("div", "i32") in ops)
    lines.append("void main() {")
    lines += [f"  {_type(memory.type)} {memory.name};" for memory in shader.variables]
    lines += _Writer(shader).block(shader.body, "  ")
    return "\n".join([*lines, "}", ""])


def _version(es: bool) -> str:
    return "#version 300 es" if es else "#version 330 core"


def _type(type: str) -> str:
    return _SCALARS[type] if width(type) == 1 else f"{_PREFIXES[type[:3]]}vec{width(type)}"


def _literal(value: Value) -> str:
    if value.type == "bool":
        return str(value.data).lower()
    if value.type == "u32":
        return f"{value.data}u"
    if value.type == "i32" and value.data == -(2**31):
        return "int(0x80000000u)"
    if value.type == "f32" and value.data and value.data >> 23 & 0xFF in (0, 0xFF):
        return f"uintBitsToFloat({value.data:#x}u)"  # no literal is sure to keep these bits
    return f"({value.number!r})" if value.number < 0 else repr(value.number)


class _Writer:
    def __init__(self, shader: Shader) -> None:
        self.names: dict[Value, str] = {}
        self.hidden = operands_to_hide(shader)

    def operand(self, value: Value, at: int) -> str:
        name = self.names[value.args[at]]
        is_hidden = (value, at) in self.hidden
        return f"intBitsToFloat(floatBitsToInt({name}) + {_ZERO})" if is_hidden else name

    def block(self, body: list[Value], indent: str) -> Iterator[str]:
        for value in body:
            args = [self.operand(value, at) for at in range(len(value.args))]
            if value.op == "const":
                self.names[value] = _literal(value)
            elif value.op == "extract":
                self.names[value] = f"{args[0]}.{'xyzw'[value.data]}"
            else:
                self.names[value] = f"v{len(self.names)}"
                yield indent + _statement(value, self.names[value], args)
            if value.body is not None:
                yield from self.block(value.body, indent + "  ")
                yield indent + "}"


def _statement(value: Value, name: str, args: list[str]) -> str:
    match value.op:
        case "if":
            return f"if ({args[0]}) {{"
        case "loop":
            return f"for (int {name} = {args[0]}; {name} < {args[1]}; {name} += {args[2]}) {{"
        case "store":
            return f"{value.data.name} = {args[0]};"
        case "output":
            varying = f"{_type(value.data.type)}({_ZERO} & int(gl_FragCoord.x))"
            return f"{value.data.name} = {args[0]}; {value.data.name}.x ^= {varying};"
        case "discard":
            return "discard;"
    return f"{_type(value.type)} {name} = {_expression(value, args)};"


def _expression(value: Value, args: list[str]) -> str:
    op, listed = value.op, ", ".join(args)
    match op:
        case "uniform":
            return f"{UNIFORMS}[{value.data // 4}].{'xyzw'[value.data % 4]}"
        case "builtin":
            return f"int(gl_FragCoord.{value.data.removeprefix('fragment_')}) ^ {_ZERO}"
        case "load":
            return str(value.data.name)
        case "fetch":
            return f"texelFetch({value.data.name}, ivec2({listed}) ^ {_ZERO}, 0)"
        case "select":
            return f"{args[0]} ? {args[1]} : {args[2]}"
        case "cast" | "vector":
            return f"{_type(value.type)}({listed})"
        case "bitcast":
            return f"{_BITCASTS.get((value.args[0].type, value.type), _type(value.type))}({listed})"
        case "pack_half":
            return f"packHalf2x16(vec2({listed}))"
        case "udiv" | "urem":
            sign = "/" if op == "udiv" else "%"
            return f"{_type(value.type)}(uint({args[0]}) {sign} uint({args[1]}))"
        case "div" if value.type == "i32":
            return f"divide({listed})"
        case "and" | "or" | "xor" if value.type == "bool":
            return f"(int({args[0]}) {INFIX[op]} int({args[1]})) != {_ZERO}"
        case "fma":  # which this version lacks, but drivers make of it
            return f"{args[0]} * {args[1]} + {args[2]}"
        case "neg":
            return f"-{listed}"
        case "not":
            return f"{'!' if value.type == 'bool' else '~'}{listed}"
    if op in INFIX:
        return f"{args[0]} {INFIX[op]} {args[1]}"
    return f"{_FUNCTIONS.get(op, op)}({listed})"
