"""Compiles shaders, and keeps the driver's binaries on disk. It runs on the device's thread."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from texelrt.backends.gl.api import ffi
from texelrt.backends.gl.gpu import Gpu
from texelrt.cache import DiskCache, code_digest
from texelrt.errors import DeviceError
from texelrt.shader import glsl
from texelrt.shader.ir import Shader

_VERTEX_SHADER, _FRAGMENT_SHADER, _LINK_STATUS = 0x8B31, 0x8B30, 0x8B82
_BINARY_RETRIEVABLE_HINT, _BINARY_LENGTH = 0x8257, 0x8741


@dataclass(frozen=True)
class Linked:
    """Its textures are on the first units, in the order of the shader's bindings."""

    name: int
    sizes: int  # the location of its uniforms; GL ignores the -1 of a shader with none


class Programs:
    def __init__(self, gpu: Gpu, cache: DiskCache) -> None:
        self._gpu, self._gl = gpu, gpu.gl
        self._cache = cache if cache.folder and gpu.has_binaries else None
        self._names: dict[str, int] = {}
        self._fresh: dict[str, int] = {}  # the fragment shaders of programs not yet checked

    def start(self, shaders: Iterable[Shader]) -> None:
        """Asks for no result, so that a driver with threads compiles them side by side."""
        for shader in shaders:
            if shader.key not in self._names:
                program = self._names[shader.key] = self._gl.glCreateProgram()
                if not self._load(program, shader):
                    self._link(program, shader)

    def restored(self, shader: Shader) -> Linked | None:
        return None if shader.key in self._fresh else self._ready(shader)

    def compiled(self, shader: Shader) -> Linked:
        gl, program = self._gl, self._names[shader.key]
        if not self._ask(program, _LINK_STATUS):
            self._gpu.check("linking")
            first, second = ffi.new("char[4096]"), ffi.new("char[4096]")
            gl.glGetShaderInfoLog(self._fresh[shader.key], len(first), ffi.NULL, first)
            gl.glGetProgramInfoLog(program, len(second), ffi.NULL, second)
            log = (ffi.string(first) + b" " + ffi.string(second)).decode(errors="replace")
            raise DeviceError(" ".join(log.split()))
        del self._fresh[shader.key]
        self._save(program, shader)
        return self._ready(shader)

    def drop(self, names: set[int]) -> None:
        for key in [key for key, name in self._names.items() if name in names]:
            self._gl.glDeleteProgram(self._names.pop(key))

    def free(self) -> None:
        self._gl.glUseProgram(0)
        while self._names:
            self._gl.glDeleteProgram(self._names.popitem()[1])

    def _link(self, program: int, shader: Shader) -> None:
        gl, es = self._gl, self._gpu.es
        self._attach(program, _VERTEX_SHADER, glsl.vertex_source(es))
        source = glsl.fragment_source(shader, es)
        self._fresh[shader.key] = self._attach(program, _FRAGMENT_SHADER, source)
        if self._cache:
            gl.glProgramParameteri(program, _BINARY_RETRIEVABLE_HINT, True)
        gl.glLinkProgram(program)

    def _attach(self, program: int, stage: int, source: str) -> int:
        gl, text = self._gl, ffi.new("char[]", source.encode())
        name: int = gl.glCreateShader(stage)
        gl.glShaderSource(name, 1, [text], ffi.NULL)
        gl.glCompileShader(name)
        gl.glAttachShader(program, name)
        gl.glDeleteShader(name)  # it lives as long as the program does
        return name

    def _ready(self, shader: Shader) -> Linked:
        gl, program = self._gl, self._names[shader.key]
        gl.glUseProgram(program)
        for unit, memory in enumerate(m for m in shader.bindings if not m.writable):
            gl.glUniform1i(gl.glGetUniformLocation(program, memory.name.encode()), unit)
        self._gpu.check("linking")
        return Linked(program, gl.glGetUniformLocation(program, glsl.UNIFORMS.encode()))

    def _ask(self, program: int, question: int) -> int:
        answer = ffi.new("int *")
        self._gl.glGetProgramiv(program, question, answer)
        return int(answer[0])

    def _key(self, shader: Shader) -> str:
        return f"gl {self._gpu.device.name} {self._gpu.device.driver} {code_digest()} {shader.key}"

    def _load(self, program: int, shader: Shader) -> bool:
        saved = self._cache and self._cache.get(self._key(shader))
        if not saved:
            return False
        format = int.from_bytes(saved[:4], "little")
        self._gl.glProgramBinary(program, format, saved[4:], len(saved) - 4)
        self._gl.glGetError()  # a driver may refuse any binary, and then the source serves
        return bool(self._ask(program, _LINK_STATUS))

    def _save(self, program: int, shader: Shader) -> None:
        if self._cache and (size := self._ask(program, _BINARY_LENGTH)):
            format, binary = ffi.new("uint *"), ffi.new("char[]", size)
            self._gl.glGetProgramBinary(program, size, ffi.NULL, format, binary)
            if not self._gl.glGetError():
                saved = format[0].to_bytes(4, "little") + ffi.buffer(binary)[:]
                self._cache.put(self._key(shader), saved)
