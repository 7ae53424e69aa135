"""One session's hold on a GL device."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any
from weakref import WeakSet

import numpy as np

from texelrt.backends.base import Arrays, Data, Executable, Options
from texelrt.backends.buffers import weight_bytes, weight_key
from texelrt.backends.facts import Report, facts_of
from texelrt.backends.faults import explained
from texelrt.backends.gl import packing
from texelrt.backends.gl.gpu import Gpu
from texelrt.backends.gl.passes import Passes, Resources
from texelrt.backends.gl.programs import Linked, Programs
from texelrt.backends.gl.textures import GlArray, Pool, Texture
from texelrt.backends.pace import Pace
from texelrt.backends.shaders import ShaderStore
from texelrt.errors import DeviceError
from texelrt.flags import Flags
from texelrt.kernels.fragment import FragmentTarget
from texelrt.kernels.grids import Edges
from texelrt.kernels.kernel import Capabilities, Target
from texelrt.plan.flat import FlatPlan, Slot
from texelrt.primitives.tensor import Fed, Tensor
from texelrt.primitives.types import Array
from texelrt.shader import glsl


def edges_for(flags: Flags, device_limit: int) -> Edges:
    longest = min(device_limit, flags.max_texture_size or device_limit)
    automatic = longest // 2 if flags.auto_squarify_narrow_texture else None
    return Edges(longest, flags.max_size_for_narrow_texture or automatic)


class _Arrays:
    """A fragment cannot write to a texture that it reads, so a run makes new arrays."""

    def __init__(self, pool: Pool, target: Target) -> None:
        self._pool, self._target = pool, target

    def owns(self, data: Data) -> bool:
        return isinstance(data, GlArray)

    def own(self, data: Data) -> GlArray:
        return self._pool.gpu.call(
            self._uploaded, data if isinstance(data, np.ndarray) else data.numpy()
        )

    def _uploaded(self, data: Array) -> GlArray:
        tensor = Tensor(data.shape, data.dtype, Fed(""))
        self._target.store_given(tensor, False)
        array = GlArray(self._pool, data.shape, data.dtype, tensor.storage)
        array.texture.write(packing.pack(data, tensor.storage))
        self._pool.gpu.check("uploading a state")
        return array

    def resized(self, wanted: Sequence[tuple[Any, int, int]]) -> Sequence[GlArray]:
        raise AssertionError("no plan for fragments appends in place")


class GlEngine:
    def __init__(self, gpu: Gpu, options: Options) -> None:
        flags, stats = options.flags, options.stats
        edges = edges_for(flags, gpu.longest)
        capabilities = Capabilities(
            bindings=17,  # the target, and the 16 samplers that every device has
            binding_bytes=2**29,  # drivers refuse larger textures, whatever their edges
            binding_elements=edges.longest**2,  # at worst, padding leaves one to a texel
            half_storage=gpu.has_halves,
            strength=facts_of(Report(0, gpu.device.kind, gpu.device.name)).strength,
            emulated=gpu.device.kind == "software",
        )
        self.target: Target = FragmentTarget(capabilities.without(flags.disable), flags.pack, edges)
        self.plans: WeakSet[FlatPlan] = WeakSet()
        self._gpu = gpu
        self._shared = Resources(gpu, stats, Pool(gpu, edges.longest, stats), edges.longest)
        self.arrays: Arrays = _Arrays(self._shared.pool, self.target)
        self._programs = Programs(gpu, options.cache)
        self._shaders: ShaderStore[Linked] = ShaderStore(
            options,
            partial(gpu.call, self._programs.compiled),
            parallel=False,
            source=partial(glsl.fragment_source, es=gpu.es),
            restore=partial(gpu.call, self._programs.restored),
        )
        # With each texture its array, since the key is that array's address.
        self._weights: dict[Hashable, tuple[Texture, Array]] = {}

    def compile(self, plan: FlatPlan) -> None:
        self._shaders.prepare(step.shader for step in plan.steps)

    def load(self, plan: FlatPlan) -> Executable:
        shaders = [step.shader for step in plan.steps]
        self._gpu.call(self._programs.start, shaders)
        weights = self._gpu.call(self._place, plan.constants)
        self._shaders.prepare(shaders)
        programs = [self._shaders.compiled[shader.key] for shader in shaders]
        self.plans.add(plan)
        return Passes(plan, programs, weights, self._shared, Pace(plan, self.target.capabilities))

    def trim(self) -> None:
        self._gpu.call(self._trim)

    def _trim(self) -> None:
        self._programs.drop({linked.name for linked in self._shaders.drop_unused(self.plans)})
        used = {weight_key(tensor) for plan in self.plans for tensor in plan.constants}
        for key in self._weights.keys() - used:
            self._weights.pop(key)[0].free()

    def _place(self, constants: list[Slot]) -> dict[Slot, Texture]:
        new = {weight_key(t): t for t in constants if weight_key(t) not in self._weights}
        try:
            for key, tensor in new.items():
                array, storage = tensor.array, tensor.storage
                assert array is not None
                rows, grid = packing.pack(array, storage), packing.grid_of(storage, array.shape)
                texture = Texture(self._gpu, storage.texel_bytes, grid, self._shared.stats)
                self._weights[key] = texture, array
                texture.write(rows)
            self._gpu.check("uploading the weights")
        except DeviceError as error:
            for key in new.keys() & self._weights.keys():
                self._weights.pop(key)[0].free()
            total = sum(map(weight_bytes, new.values()))
            raise explained(error, f"the weights need {total:,} bytes") from None
        return {tensor: self._weights[weight_key(tensor)][0] for tensor in constants}

    def close(self) -> None:
        self._gpu.post(self._close)
        self._gpu.wait()

    def _close(self) -> None:
        self._programs.free()
        while self._weights:
            self._weights.popitem()[1][0].free()
        self._shared.pool.close()
        self._gpu.gl.glFinish()  # drivers free a texture only when their queue has passed it
