"""The binary form of a SPIR-V module: its sections, types and constants."""

from __future__ import annotations

import struct
from array import array
from enum import IntEnum
from typing import Any

from texelrt.shader.ir import width


class Op(IntEnum):
    Extension = 10
    ExtInstImport = 11
    ExtInst = 12
    MemoryModel = 14
    EntryPoint = 15
    ExecutionMode = 16
    Capability = 17
    TypeVoid = 19
    TypeBool = 20
    TypeInt = 21
    TypeFloat = 22
    TypeVector = 23
    TypeImage = 25
    TypeArray = 28
    TypeRuntimeArray = 29
    TypeStruct = 30
    TypePointer = 32
    TypeFunction = 33
    ConstantTrue = 41
    ConstantFalse = 42
    Constant = 43
    ConstantComposite = 44
    SpecConstant = 50
    Function = 54
    FunctionEnd = 56
    Variable = 59
    Load = 61
    Store = 62
    AccessChain = 65
    Decorate = 71
    MemberDecorate = 72
    CompositeConstruct = 80
    CompositeExtract = 81
    CompositeInsert = 82
    ImageFetch = 95
    ImageWrite = 99
    ConvertFToU = 109
    ConvertFToS = 110
    ConvertSToF = 111
    ConvertUToF = 112
    FConvert = 115
    Bitcast = 124
    FNegate = 127
    IAdd = 128
    FAdd = 129
    ISub = 130
    FSub = 131
    IMul = 132
    FMul = 133
    UDiv = 134
    SDiv = 135
    FDiv = 136
    UMod = 137
    LogicalEqual = 164
    LogicalNotEqual = 165
    LogicalOr = 166
    LogicalAnd = 167
    LogicalNot = 168
    Select = 169
    IEqual = 170
    ULessThan = 176
    SLessThan = 177
    ULessThanEqual = 178
    SLessThanEqual = 179
    FOrdEqual = 180
    FOrdLessThan = 184
    FOrdLessThanEqual = 188
    ShiftRightLogical = 194
    ShiftRightArithmetic = 195
    ShiftLeftLogical = 196
    BitwiseOr = 197
    BitwiseXor = 198
    BitwiseAnd = 199
    Not = 200
    ControlBarrier = 224
    MemoryBarrier = 225
    AtomicUMax = 239
    Phi = 245
    LoopMerge = 246
    SelectionMerge = 247
    Label = 248
    Branch = 249
    BranchConditional = 250
    Return = 253
    GroupNonUniformAny = 335
    GroupNonUniformShuffleXor = 346
    TypeCooperativeMatrixKHR = 4456
    CooperativeMatrixLoadKHR = 4457
    CooperativeMatrixStoreKHR = 4458
    CooperativeMatrixMulAddKHR = 4459
    CooperativeMatrixLengthKHR = 4460


class Capability(IntEnum):
    Shader = 1
    Float16 = 9
    GroupNonUniform = 61
    GroupNonUniformVote = 62
    GroupNonUniformShuffle = 65
    SignedZeroInfNanPreserve = 4466
    RoundingModeRTE = 4467
    VulkanMemoryModel = 5345
    CooperativeMatrixKHR = 6022


class Decoration(IntEnum):
    SpecId = 1
    Block = 2
    ArrayStride = 6
    BuiltIn = 11
    NonWritable = 24
    NonReadable = 25
    Binding = 33
    DescriptorSet = 34
    Offset = 35
    NoContraction = 42


class Mode(IntEnum):
    LocalSize = 17
    SignedZeroInfNanPreserve = 4461
    RoundingModeRTE = 4462


class Storage(IntEnum):
    UniformConstant = 0
    Input = 1
    Uniform = 2
    Workgroup = 4
    Function = 7
    StorageBuffer = 12


SCOPE_DEVICE = 1
SCOPE_WORKGROUP = 2
SCOPE_SUBGROUP = 3
_MAGIC = 0x07230203
_VERSION = 0x00010300  # 1.3, which Vulkan 1.1 takes
_MATRIX_USES = {"a": 0, "b": 1, "sum": 2, "half": 2}


def string(text: str) -> tuple[int, ...]:
    data = text.encode()
    data += bytes(4 - len(data) % 4)
    return struct.unpack(f"<{len(data) // 4}I", data)


def encode(section: list[int], op: int, *operands: int) -> None:
    section += ((len(operands) + 1) << 16 | op, *operands)


class Module:
    def __init__(self) -> None:
        self.capabilities = {Capability.Shader}
        self.extensions: set[str] = set()
        self.header: list[int] = []
        self.decorations: list[int] = []
        self.globals: list[int] = []
        self.code: list[int] = []
        self._last = 0
        self._declared: dict[Any, int] = {}

    def new_id(self) -> int:
        self._last += 1
        return self._last

    def new_type(self, op: Op, *operands: int) -> int:
        result = self.new_id()
        encode(self.globals, op, result, *operands)
        return result

    def declare(self, op: Op, *operands: int) -> int:
        """A type that may be declared only once."""
        key = (op, *operands)
        if key not in self._declared:
            self._declared[key] = self.new_type(op, *operands)
        return self._declared[key]

    def type(self, name: str) -> int:
        if name not in self._declared:
            self._declared[name] = self._type(name)
        return self._declared[name]

    def _type(self, name: str) -> int:
        if name.startswith("matrix"):
            _, use, rows, columns = name.split(":")
            self.capabilities |= {Capability.CooperativeMatrixKHR, Capability.VulkanMemoryModel}
            self.extensions |= {"SPV_KHR_cooperative_matrix", "SPV_KHR_vulkan_memory_model"}
            numbers = (SCOPE_SUBGROUP, int(rows), int(columns), _MATRIX_USES[use])
            element = self.type("f32" if use == "sum" else "f16")
            return self.declare(Op.TypeCooperativeMatrixKHR, element, *map(self.number, numbers))
        if width(name) > 1:
            return self.declare(Op.TypeVector, self.type(name[:3]), width(name))
        if name == "f16":
            self.capabilities.add(Capability.Float16)
        if name in ("f32", "f16"):
            return self.declare(Op.TypeFloat, int(name[1:]))
        if name in ("i32", "u32"):
            # The opcode, not the type, says whether an operation is signed.
            return self.declare(Op.TypeInt, 32, 0)
        return self.declare({"bool": Op.TypeBool, "void": Op.TypeVoid}[name])

    def pointer(self, storage: Storage, type: int) -> int:
        return self.declare(Op.TypePointer, storage, type)

    def constant(self, op: Op, type: str, *operands: int) -> int:
        key = (op, self.type(type), *operands)
        if key not in self._declared:
            self._declared[key] = self.new_id()
            encode(self.globals, op, self.type(type), self._declared[key], *operands)
        return self._declared[key]

    def number(self, value: int) -> int:
        return self.constant(Op.Constant, "u32", value % 2**32)

    def variable(self, storage: Storage, type: int) -> int:
        pointer, result = self.pointer(storage, type), self.new_id()
        encode(self.globals, Op.Variable, pointer, result, storage)
        return result

    def decorate(self, target: int, decoration: Decoration, *operands: int) -> None:
        encode(self.decorations, Op.Decorate, target, decoration, *operands)

    def binary(self) -> bytes:
        words = [_MAGIC, _VERSION, 0, self._last + 1, 0]
        for capability in sorted(self.capabilities):
            encode(words, Op.Capability, capability)
        for extension in sorted(self.extensions):
            encode(words, Op.Extension, *string(extension))
        return array(
            "I", words + self.header + self.decorations + self.globals + self.code
        ).tobytes()
