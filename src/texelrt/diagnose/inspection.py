"""What a session makes of a model, found by watching one run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from texelrt.backends.buffers import weight_bytes, weight_key
from texelrt.plan.flatten import flatten
from texelrt.plan.plan import Step
from texelrt.runtime.outline import is_control
from texelrt.runtime.session import Runner
from texelrt.runtime.stage import Stage
from texelrt.shader import spirv
from texelrt.sizes.table import evaluator

_SUFFIXES = {"vulkan": "txt", "webgpu": "wgsl", "gl": "frag"}


class Inspection:
    def __init__(self, runner: Runner, values: dict[str, Any]) -> None:
        self._device, self._listing = runner.device, runner.context.options.listing
        self._stages: set[Stage] = set()  # a loop's come many times
        self.steps: list[tuple[Step, list[int]]] = []  # each with the shape of its result
        self.hosted: dict[str, str] = {}  # the label of each node on the host, and the reason
        self._weights: dict[Any, int] = {}
        runner.watch(values, self._see)
        if runner.device.backend == "host":
            self.hosted = {node.label: "the back end is the host" for node in runner.graph.nodes}

    def _see(self, stage: Stage, symbols: list[int], values: Mapping[str, Any]) -> None:
        if stage in self._stages:
            return
        self._stages.add(stage)
        if plan := stage.plan:
            for step in plan.steps:
                self.steps.append((step, evaluator(plan.scope, step.kernel.out.shape)(symbols)))
            self._weights |= {weight_key(t): weight_bytes(t) for t in flatten(plan).constants}
        if stage.refused and not (stage.loops or is_control(stage.refused)):
            self.hosted[stage.refused.label] = str(stage.refusal)

    @property
    def weight_bytes(self) -> int:
        return sum(self._weights.values())

    def shader_files(self) -> dict[str, bytes]:
        """By file name: each shader's source, and on Vulkan its SPIR-V too."""
        device, sources = self._device, self._listing.sources
        shaders = {step.dispatch.shader.key: step.dispatch.shader for step, _ in self.steps}
        files = {}
        for key, shader in shaders.items():
            # Many fused ops make a key that is too long for a file's name.
            name = key if len(key) <= 160 else f"{key[:135]}{key[-25:]}"
            files[f"{name}.{_SUFFIXES[device.backend]}"] = sources[key](shader).encode()
            if device.backend == "vulkan":
                from texelrt.backends.vulkan.physical import physical_devices

                files[f"{name}.spv"] = spirv.write(shader, physical_devices()[device.index].dialect)
        return files
