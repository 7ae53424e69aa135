"""Textures, their reuse, and the arrays that stay in them. GL calls run on the device's thread."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

import numpy as np

from texelrt.backends.base import Stats
from texelrt.backends.gl import packing
from texelrt.backends.gl.api import ffi, generate
from texelrt.backends.gl.gpu import Gpu
from texelrt.kernels.texels import Texels
from texelrt.primitives.types import Array, DType

TEXTURE_2D, FRAMEBUFFER = 0x0DE1, 0x8D40
_MAG_FILTER, _MIN_FILTER, _NEAREST, _COLOR_ATTACHMENT = 0x2800, 0x2801, 0x2600, 0x8CE0
# For each size of texel in bytes: the internal format, the channels, and the type of a channel.
_FORMATS = {
    1: (0x8232, 0x8D94, 0x1401),  # R8UI
    2: (0x8234, 0x8D94, 0x1403),  # R16UI
    4: (0x8236, 0x8D94, 0x1405),  # R32UI
    8: (0x823C, 0x8228, 0x1405),  # RG32UI
    16: (0x8D70, 0x8D99, 0x1405),  # RGBA32UI
}

Grid = tuple[int, int]  # a width and a height


class Texture:
    """A tensor lies in its lower left corner, so one texture serves every shape that fits."""

    def __init__(self, gpu: Gpu, texel_bytes: int, size: Grid, stats: Stats) -> None:
        self.gpu, self.texel_bytes, self.size, self._stats = gpu, texel_bytes, size, stats
        self.bytes = texel_bytes * size[0] * size[1]
        gl, (internal, *self._layout) = gpu.gl, _FORMATS[texel_bytes]
        self.name = generate(gl.glGenTextures)
        gl.glBindTexture(TEXTURE_2D, self.name)
        for filter in (_MAG_FILTER, _MIN_FILTER):  # with any other, integers read as zeros
            gl.glTexParameteri(TEXTURE_2D, filter, _NEAREST)
        gl.glTexImage2D(TEXTURE_2D, 0, internal, *size, 0, *self._layout, ffi.NULL)
        self._framebuffer = 0
        stats.allocations += 1
        stats.device_bytes += self.bytes
        try:
            gpu.check(f"allocating a texture of {self.bytes:,} bytes")
        except BaseException:
            self.free()
            raise

    def holds(self, texel_bytes: int, grid: Grid) -> bool:
        return self.texel_bytes == texel_bytes and all(map(int.__le__, grid, self.size))

    def write(self, rows: Array) -> None:
        gl, grid = self.gpu.gl, (rows.shape[1] // self.texel_bytes, len(rows))
        gl.glBindTexture(TEXTURE_2D, self.name)
        gl.glTexSubImage2D(TEXTURE_2D, 0, 0, 0, *grid, *self._layout, ffi.from_buffer(rows))

    def bind_as_target(self) -> None:
        gl, first = self.gpu.gl, not self._framebuffer
        if first:
            self._framebuffer = generate(gl.glGenFramebuffers)
        gl.glBindFramebuffer(FRAMEBUFFER, self._framebuffer)
        if first:
            gl.glFramebufferTexture2D(FRAMEBUFFER, _COLOR_ATTACHMENT, TEXTURE_2D, self.name, 0)

    def read(self, grid: Grid) -> Array:
        """Four words to a texel is the only form in which every device gives integers back."""
        texels = np.empty((grid[1], grid[0], 16), np.uint8)
        self.bind_as_target()
        self.gpu.gl.glReadPixels(0, 0, *grid, *_FORMATS[16][1:], ffi.from_buffer(texels))
        self.gpu.check("running the model")
        narrow = texels.view(f"V{self.texel_bytes}")[..., 0]
        return np.ascontiguousarray(narrow).view(np.uint8)

    def free(self) -> None:
        self.gpu.gl.glDeleteFramebuffers(1, [self._framebuffer])
        self.gpu.gl.glDeleteTextures(1, [self.name])
        self._stats.device_bytes -= self.bytes


def roomy(grid: Grid, longest: int) -> Grid:
    """Each edge rounded up to three leading bits, so that shapes which are close share a size."""

    def rounded(edge: int) -> int:
        spare = max(0, edge.bit_length() - 3)
        return min(longest, -(-edge >> spare) << spare)

    width, height = map(rounded, grid)
    return width, height


def smallest(textures: Iterable[Texture], texel_bytes: int, grid: Grid) -> Texture | None:
    fitting = (texture for texture in textures if texture.holds(texel_bytes, grid))
    return min(fitting, key=lambda texture: texture.bytes, default=None)


class Pool:
    """Textures for arrays that stay on the device. The last few dropped are kept for reuse."""

    def __init__(self, gpu: Gpu, longest: int, stats: Stats) -> None:
        self.gpu, self._longest, self._stats = gpu, longest, stats
        self._idle: list[Texture] = []
        self.spare = 4  # how many it keeps when they come back

    def take(self, texel_bytes: int, grid: Grid) -> Texture:
        found = smallest(self._idle, texel_bytes, grid)
        if found and found.bytes <= max(2**16, 4 * texel_bytes * grid[0] * grid[1]):
            self._idle.remove(found)
            return found
        return Texture(self.gpu, texel_bytes, roomy(grid, self._longest), self._stats)

    def give_back(self, texture: Texture) -> None:
        self._idle.append(texture)
        while len(self._idle) > self.spare:
            self._idle.pop(0).free()

    def close(self) -> None:
        self.spare = 0
        while self._idle:
            self._idle.pop().free()


class GlArray:
    """It outlives its session, and any session on its device can read it."""

    def __init__(self, pool: Pool, shape: tuple[int, ...], dtype: DType, storage: Texels) -> None:
        self.shape, self.dtype, self.storage = shape, dtype, storage
        self.grid = packing.grid_of(storage, shape)
        self.texture = pool.take(storage.texel_bytes, self.grid)
        weakref.finalize(self, pool.gpu.post, pool.give_back, self.texture).atexit = False

    def numpy(self) -> Array:
        rows = self.texture.gpu.call(self.texture.read, self.grid)
        return packing.unpack(rows, self.storage, self.shape, self.dtype)
