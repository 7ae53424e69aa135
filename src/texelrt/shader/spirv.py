"""Writes the shader IR as SPIR-V for Vulkan."""

from __future__ import annotations

from dataclasses import dataclass

from texelrt.pauses import pause
from texelrt.shader.algebra import STRICT, operands_to_hide
from texelrt.shader.ir import Memory, Shader, Value, walk, width
from texelrt.shader.spirv_module import (
    SCOPE_DEVICE,
    SCOPE_SUBGROUP,
    SCOPE_WORKGROUP,
    Capability,
    Decoration,
    Mode,
    Module,
    Op,
    Storage,
    encode,
    string,
)

# Which column of the next two tables serves a type, by the first three letters of its name.
_COLUMNS = {"f32": 0, "mat": 0, "i32": 1, "u32": 2, "boo": 3}
_OPCODES: dict[str, tuple[Op | None, ...]] = {
    "add": (Op.FAdd, Op.IAdd, Op.IAdd),
    "sub": (Op.FSub, Op.ISub, Op.ISub),
    "mul": (Op.FMul, Op.IMul, Op.IMul),
    "div": (Op.FDiv, Op.SDiv, Op.UDiv),
    "udiv": (None, Op.UDiv, Op.UDiv),
    "urem": (None, Op.UMod, Op.UMod),
    "neg": (Op.FNegate,),
    "lt": (Op.FOrdLessThan, Op.SLessThan, Op.ULessThan),
    "le": (Op.FOrdLessThanEqual, Op.SLessThanEqual, Op.ULessThanEqual),
    "eq": (Op.FOrdEqual, Op.IEqual, Op.IEqual, Op.LogicalEqual),
    "and": (None, Op.BitwiseAnd, Op.BitwiseAnd, Op.LogicalAnd),
    "or": (None, Op.BitwiseOr, Op.BitwiseOr, Op.LogicalOr),
    "xor": (None, Op.BitwiseXor, Op.BitwiseXor, Op.LogicalNotEqual),
    "not": (None, Op.Not, Op.Not, Op.LogicalNot),
    "shl": (None, Op.ShiftLeftLogical, Op.ShiftLeftLogical),
    "shr": (None, Op.ShiftRightArithmetic, Op.ShiftRightLogical),
    "select": (None, None, None, Op.Select),
    "vector": (Op.CompositeConstruct,) * 3,
    "matrix_multiply_add": (Op.CooperativeMatrixMulAddKHR,),
}
# Instructions of GLSL.std.450.
_EXTENDED = {
    "round": (2,), "trunc": (3,), "abs": (4,), "floor": (8,), "ceil": (9,), "sin": (13,),
    "cos": (14,), "exp": (27,), "log": (28,), "exp2": (29,), "log2": (30,), "sqrt": (31,),
    "rsqrt": (32,), "min": (37, 39, 38), "max": (40, 42, 41), "fma": (50,),
    "unpack_half": (0, 0, 62),
}  # fmt: skip
_PACK_HALF = 58
_IMAGE_FORMATS = {32: 30, 16: 31}  # Rgba32ui and Rgba16ui
_THREE_DIMENSIONS, _LOD = 2, 0x2
_NO_FORMAT, _SAMPLED, _STORED = 0, 1, 2
_LOOP_CONTROLS = {"": 0, "unrolled": 1, "rolled": 2}
_CASTS = {
    ("f32", "i32"): Op.ConvertFToS,
    ("f32", "u32"): Op.ConvertFToU,
    ("i32", "f32"): Op.ConvertSToF,
    ("u32", "f32"): Op.ConvertUToF,
}
# The BuiltIn, and which component of it.
_BUILTINS = {
    "groups_x": (24, 0), "group_x": (26, 0), "group_y": (26, 1), "group_z": (26, 2),
    "local_index": (29, None), "subgroup": (40, None), "lane": (41, None),
    "subgroup_size": (36, None),
}  # fmt: skip
_LOGICAL, _GLSL450, _VULKAN = 0, 1, 3  # the addressing model, and the two memory models
_GL_COMPUTE = 5
_ACQUIRE_RELEASE_WORKGROUP = 0x8 | 0x100
_MAKE_AVAILABLE, _MAKE_VISIBLE, _NON_PRIVATE = 0x8, 0x10, 0x20


@dataclass(frozen=True)
class Dialect:
    """What the device lets a module ask for."""

    keeps_nan: bool = False  # SignedZeroInfNanPreserve
    rounds_halves: bool = False  # Float16 with RoundingModeRTE; PackHalf2x16 may round toward zero
    no_contraction: bool = True  # if not, operands are hidden, as in the other languages
    subgroup_barriers: bool = True  # if not, a subgroup runs in lockstep and needs none


def write(shader: Shader, dialect: Dialect) -> bytes:
    return _Writer(shader, dialect).binary()


class _Writer:
    def __init__(self, shader: Shader, dialect: Dialect) -> None:
        self.shader, self.dialect = shader, dialect
        self.module = Module()
        self.glsl = self.module.new_id()
        self.ids: dict[Value, int] = {}
        self.variables: dict[object, int] = {}
        self.inputs: list[int] = []
        self.label = 0
        self.hidden = set() if dialect.no_contraction else operands_to_hide(shader)
        # Cooperative matrices come with the Vulkan memory model, where sharing is explicit.
        self.explicit_sharing = any(v.type.startswith("matrix") for v in walk(shader.body))

    def binary(self) -> bytes:
        module, main = self.module, self.module.new_id()
        void = module.type("void")
        self.emit(Op.Function, void, main, 0, module.declare(Op.TypeFunction, void))
        self.begin(module.new_id())
        for memory in self.shader.variables:
            self.variables[memory] = self.declare(memory)
        self.block(self.shader.body)
        self.emit(Op.Return)
        self.emit(Op.FunctionEnd)
        self.write_header(main)
        return module.binary()

    def write_header(self, main: int) -> None:
        module, header = self.module, self.module.header
        encode(header, Op.ExtInstImport, self.glsl, *string("GLSL.std.450"))
        encode(header, Op.MemoryModel, _LOGICAL, _VULKAN if self.explicit_sharing else _GLSL450)
        encode(header, Op.EntryPoint, _GL_COMPUTE, main, *string("main"), *self.inputs)
        encode(header, Op.ExecutionMode, main, Mode.LocalSize, self.shader.workgroup, 1, 1)
        if self.dialect.keeps_nan:
            module.capabilities.add(Capability.SignedZeroInfNanPreserve)
            module.extensions.add("SPV_KHR_float_controls")
            encode(header, Op.ExecutionMode, main, Mode.SignedZeroInfNanPreserve, 32)
        if self.dialect.rounds_halves and Capability.Float16 in module.capabilities:
            module.capabilities.add(Capability.RoundingModeRTE)
            module.extensions.add("SPV_KHR_float_controls")
            encode(header, Op.ExecutionMode, main, Mode.RoundingModeRTE, 16)

    def emit(self, op: Op, *operands: int) -> None:
        encode(self.module.code, op, *operands)

    def result(self, op: Op, type: str | int, *operands: int) -> int:
        result = self.module.new_id()
        self.emit(op, self.module.type(type) if isinstance(type, str) else type, result, *operands)
        return result

    def begin(self, label: int) -> None:
        self.label = label
        self.emit(Op.Label, label)

    def declare(self, memory: Memory) -> int:
        module, type = self.module, self.module.type(memory.type)
        if memory.space == "local":
            return self.result(
                Op.Variable, module.pointer(Storage.Function, type), Storage.Function
            )
        array = module.declare(Op.TypeArray, type, module.number(memory.length))
        return module.variable(Storage.Workgroup, array)

    def block(self, body: list[Value]) -> None:
        for value in body:
            pause()
            args = [self.operand(value, at) for at in range(len(value.args))]
            if value.op in _OPCODES:
                opcode = _OPCODES[value.op][_COLUMNS[value.args[0].type[:3]]]
                assert opcode is not None
                self.ids[value] = self.result(opcode, value.type, *args)
                if value.type == "f32" and value.op in STRICT and self.dialect.no_contraction:
                    self.module.decorate(self.ids[value], Decoration.NoContraction)
            elif value.op in _EXTENDED:
                number = _EXTENDED[value.op][_COLUMNS[value.args[0].type[:3]]]
                self.ids[value] = self.result(Op.ExtInst, value.type, self.glsl, number, *args)
            else:
                self.ids[value] = getattr(self, f"write_{value.op}")(value, *args)

    def operand(self, value: Value, at: int) -> int:
        operand = self.ids[value.args[at]]
        if (value, at) not in self.hidden:
            return operand
        # A driver cannot see that every grid is one workgroup deep.
        bits, zero = self.result(Op.Bitcast, "u32", operand), self.builtin("group_z")
        return self.result(Op.Bitcast, "f32", self.result(Op.IAdd, "u32", bits, zero))

    def write_const(self, value: Value) -> int:
        if value.type == "bool":
            return self.module.constant(Op.ConstantTrue if value.data else Op.ConstantFalse, "bool")
        return self.module.constant(Op.Constant, value.type, value.data % 2**32)

    def write_cast(self, value: Value, operand: int) -> int:
        opcode = _CASTS.get((value.args[0].type, value.type))
        return self.result(opcode, value.type, operand) if opcode else operand

    def write_bitcast(self, value: Value, operand: int) -> int:
        same = self.module.type(value.type) == self.module.type(value.args[0].type)
        return operand if same else self.result(Op.Bitcast, value.type, operand)

    def write_extract(self, value: Value, vector: int) -> int:
        return self.result(Op.CompositeExtract, value.type, vector, value.data)

    def write_pack_half(self, value: Value, low: int, high: int) -> int:
        pair = self.result(Op.CompositeConstruct, "f32x2", low, high)
        if self.dialect.rounds_halves:
            return self.result(Op.Bitcast, "u32", self.result(Op.FConvert, "f16x2", pair))
        return self.result(Op.ExtInst, "u32", self.glsl, _PACK_HALF, pair)

    def write_builtin(self, value: Value) -> int:
        return self.builtin(value.data)

    def builtin(self, name: str) -> int:
        builtin, component = _BUILTINS[name]
        type = "u32" if component is None else "u32x3"
        if builtin not in self.variables:
            self.variables[builtin] = self.module.variable(Storage.Input, self.module.type(type))
            self.module.decorate(self.variables[builtin], Decoration.BuiltIn, builtin)
            self.inputs.append(self.variables[builtin])
        if name in ("subgroup", "subgroup_size", "lane"):
            self.module.capabilities.add(Capability.GroupNonUniform)
        whole = self.result(Op.Load, type, self.variables[builtin])
        return (
            whole
            if component is None
            else self.result(Op.CompositeExtract, "u32", whole, component)
        )

    def bind(self, storage: Storage, binding: int, members: list[int]) -> int:
        """A block whose members, if it has more than one, are words."""
        module = self.module
        block = module.new_type(Op.TypeStruct, *members)
        module.decorate(block, Decoration.Block)
        for at in range(len(members)):
            encode(module.decorations, Op.MemberDecorate, block, at, Decoration.Offset, 4 * at)
        variable = module.variable(storage, block)
        module.decorate(variable, Decoration.DescriptorSet, 0)
        module.decorate(variable, Decoration.Binding, binding)
        return variable

    def write_uniform(self, value: Value) -> int:
        word = self.module.type("i32")
        if "uniforms" not in self.variables:
            self.variables["uniforms"] = self.bind(
                Storage.Uniform, 0, [word] * self.shader.uniforms
            )
        pointer = self.module.pointer(Storage.Uniform, word)
        member = self.module.number(value.data)
        return self.result(
            Op.Load, word, self.result(Op.AccessChain, pointer, self.variables["uniforms"], member)
        )

    def view(self, memory: Memory, type: str) -> int:
        """A buffer as an array of `type`. One binding can have several views."""
        if (memory, type) not in self.variables:
            module = self.module
            array = module.new_type(Op.TypeRuntimeArray, module.type(type))
            module.decorate(array, Decoration.ArrayStride, 4 * width(type))
            variable = self.bind(
                Storage.StorageBuffer, self.shader.bindings.index(memory) + 1, [array]
            )
            if not memory.writable:
                module.decorate(variable, Decoration.NonWritable)
            self.variables[memory, type] = variable
        return self.variables[memory, type]

    def place(self, memory: Memory, type: str, *index: int) -> int:
        if memory.space == "local":
            return self.variables[memory]
        element = self.module.type(type)
        if memory.space == "shared":
            pointer = self.module.pointer(Storage.Workgroup, element)
            return self.result(Op.AccessChain, pointer, self.variables[memory], *index)
        pointer = self.module.pointer(Storage.StorageBuffer, element)
        return self.result(
            Op.AccessChain, pointer, self.view(memory, type), self.module.number(0), *index
        )

    def access(self, memory: Memory, operation: int) -> tuple[int, ...]:
        if memory.space == "shared" and self.explicit_sharing:
            return operation | _NON_PRIVATE, self.module.number(SCOPE_WORKGROUP)
        return ()

    def write_load(self, value: Value, *index: int) -> int:
        place = self.place(value.data, value.type, *index)
        return self.result(Op.Load, value.type, place, *self.access(value.data, _MAKE_VISIBLE))

    def write_store(self, value: Value, *args: int) -> None:
        place = self.place(value.data, value.args[-1].type, *args[:-1])
        self.emit(Op.Store, place, args[-1], *self.access(value.data, _MAKE_AVAILABLE))

    write_store_word = write_store

    def image(self, memory: Memory) -> int:
        """A storage image if it is written, and else a sampled one."""
        module = self.module
        use = (_STORED, _IMAGE_FORMATS[memory.bits]) if memory.writable else (_SAMPLED, _NO_FORMAT)
        type = module.declare(Op.TypeImage, module.type("u32"), _THREE_DIMENSIONS, 0, 0, 0, *use)
        if memory not in self.variables:
            variable = self.variables[memory] = module.variable(Storage.UniformConstant, type)
            module.decorate(variable, Decoration.DescriptorSet, 0)
            module.decorate(variable, Decoration.Binding, self.shader.bindings.index(memory) + 1)
            if memory.writable:
                module.decorate(variable, Decoration.NonReadable)
        return self.result(Op.Load, type, self.variables[memory])

    def write_fetch(self, value: Value, *coordinates: int) -> int:
        at, level = self.result(Op.CompositeConstruct, "i32x3", *coordinates), self.module.number(0)
        return self.result(Op.ImageFetch, value.type, self.image(value.data), at, _LOD, level)

    def write_store_texel(self, value: Value, *args: int) -> None:
        at = self.result(Op.CompositeConstruct, "i32x3", *args[:3])
        self.emit(Op.ImageWrite, self.image(value.data), at, args[3])

    def write_packed_dim(self, value: Value) -> int:
        """Its id is the image's binding. The pipeline gives its value, so the module has none."""
        module = self.module
        type, constant = module.type("i32"), module.new_id()
        encode(module.globals, Op.SpecConstant, type, constant, 0)
        module.decorate(constant, Decoration.SpecId, self.shader.bindings.index(value.data) + 1)
        return constant

    def write_atomic_max(self, value: Value, index: int, word: int) -> None:
        scope, relaxed = self.module.number(SCOPE_DEVICE), self.module.number(0)
        self.result(
            Op.AtomicUMax, "u32", self.place(value.data, "u32", index), scope, relaxed, word
        )

    def write_barrier(self, value: Value, among: int = SCOPE_WORKGROUP) -> None:
        scope = self.module.number(among)
        self.emit(Op.ControlBarrier, scope, scope, self.module.number(_ACQUIRE_RELEASE_WORKGROUP))

    def write_subgroup_barrier(self, value: Value) -> None:
        if self.dialect.subgroup_barriers:
            self.write_barrier(value, SCOPE_SUBGROUP)
        else:
            operands = SCOPE_SUBGROUP, _ACQUIRE_RELEASE_WORKGROUP
            self.emit(Op.MemoryBarrier, *map(self.module.number, operands))

    def write_any(self, value: Value, test: int) -> int:
        self.module.capabilities.add(Capability.GroupNonUniformVote)
        return self.result(Op.GroupNonUniformAny, "bool", self.module.number(SCOPE_SUBGROUP), test)

    def write_shuffle_xor(self, value: Value, word: int) -> int:
        self.module.capabilities.add(Capability.GroupNonUniformShuffle)
        scope, mask = self.module.number(SCOPE_SUBGROUP), self.module.number(value.data)
        return self.result(Op.GroupNonUniformShuffleXor, value.type, scope, word, mask)

    def write_matrix_zero(self, value: Value) -> int:
        zero = self.module.constant(Op.Constant, "f32", 0)
        return self.module.constant(Op.ConstantComposite, value.type, zero)

    def write_matrix_of(self, value: Value, *components: int) -> int:
        matrix = self.write_matrix_zero(value)
        for at, component in enumerate(components):
            matrix = self.result(Op.CompositeInsert, value.type, component, matrix, at)
        return matrix

    def write_matrix_of_words(self, value: Value, *words: int) -> int:
        zero = self.module.constant(Op.Constant, "f16", 0)
        matrix = self.module.constant(Op.ConstantComposite, value.type, zero)
        for at, word in enumerate(words):
            pair = self.result(Op.Bitcast, "f16x2", word)
            for side in (0, 1):
                half = self.result(Op.CompositeExtract, "f16", pair, side)
                matrix = self.result(Op.CompositeInsert, value.type, half, matrix, 2 * at + side)
        return matrix

    def write_matrix_length(self, value: Value, matrix: int) -> int:
        type = self.module.type(value.args[0].type)
        return self.result(Op.CooperativeMatrixLengthKHR, "u32", type)

    def write_matrix_halves(self, value: Value, matrix: int) -> int:
        return self.result(Op.FConvert, value.type, matrix)

    def write_matrix_load(self, value: Value, index: int, stride: int) -> int:
        memory, by_columns = value.data
        place, layout = self.place(memory, memory.type, index), self.module.number(by_columns)
        access = self.access(memory, _MAKE_VISIBLE)
        return self.result(Op.CooperativeMatrixLoadKHR, value.type, place, layout, stride, *access)

    def write_matrix_store(self, value: Value, index: int, stride: int, matrix: int) -> None:
        memory, by_columns = value.data
        place, layout = self.place(memory, memory.type, index), self.module.number(by_columns)
        access = self.access(memory, _MAKE_AVAILABLE)
        self.emit(Op.CooperativeMatrixStoreKHR, place, matrix, layout, stride, *access)

    def write_if(self, value: Value, condition: int) -> None:
        inside, after = self.module.new_id(), self.module.new_id()
        self.emit(Op.SelectionMerge, after, 0)
        self.emit(Op.BranchConditional, condition, inside, after)
        self.begin(inside)
        self.block(value.body or [])
        self.emit(Op.Branch, after)
        self.begin(after)

    def write_loop(self, value: Value, start: int, stop: int, step: int) -> None:
        head, inside, advance, after, following = (self.module.new_id() for _ in range(5))
        before = self.label
        self.emit(Op.Branch, head)
        self.begin(head)
        counter = self.ids[value] = self.result(Op.Phi, "i32", start, before, following, advance)
        more = self.result(Op.SLessThan, "bool", counter, stop)
        self.emit(Op.LoopMerge, after, advance, _LOOP_CONTROLS[value.data])
        self.emit(Op.BranchConditional, more, inside, after)
        self.begin(inside)
        self.block(value.body or [])
        self.emit(Op.Branch, advance)
        self.begin(advance)
        self.emit(Op.IAdd, self.module.type("i32"), following, counter, step)
        self.emit(Op.Branch, head)
        self.begin(after)
