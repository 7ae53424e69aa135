"""Compares what each kernel stores with ONNX's reference implementation.

The reference goes on from the device's values, so rounding does not pile up and a fault shows only
in the kernel that has it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import texelrt
from texelrt.backends.base import Device
from texelrt.errors import TexelError
from texelrt.graph.model import Node
from texelrt.graph.order import node_reads
from texelrt.host.nodes import on_host
from texelrt.kernels.kernel import axes_in_memory
from texelrt.plan.exposing import exposing
from texelrt.primitives.tensor import Tensor
from texelrt.primitives.types import Array
from texelrt.runtime.loading import Loaded
from texelrt.runtime.pieces import InPieces
from texelrt.runtime.program import Program
from texelrt.runtime.stage import Stage
from texelrt.sizes.size import hint

_ELEMENTS_AT_ONCE = 2**26
_MASKS = 1e30  # values beyond this say nothing of a tensor's scale
_MOST_SHOWN = 5
_HALVES = ("float16", "bfloat16")


@dataclass(frozen=True)
class Finding:
    value: str  # the name of the tensor
    nodes: tuple[str, ...]  # all that its kernel computes
    key: str  # of the shader
    problem: str


@dataclass
class Report:
    """Its text is fit for a bug report."""

    device: Device
    settings: str
    findings: list[Finding] = field(default_factory=list)  # in the model's order
    compared: int = 0  # tensors
    unchecked: list[str] = field(default_factory=list)  # nodes that have no reference

    @property
    def ok(self) -> bool:
        return not self.findings

    def __str__(self) -> str:
        device = self.device
        lines = [
            f"texelrt {texelrt.__version__}, {self.settings}",
            f"Device: {device.name} ({device.backend}, {device.kind})",
            f"Driver: {device.driver}; features: {', '.join(device.features) or 'none'}",
            f"Compared {self.compared} tensors; {len(self.findings) or 'none'} had a problem.",
        ]
        for finding in self.findings[:_MOST_SHOWN]:
            lines.append(f"{finding.value!r}: {finding.problem}")
            lines += [f"  nodes:  {', '.join(finding.nodes)}", f"  shader: {finding.key}"]
        if self.unchecked:
            first = ", ".join(self.unchecked[:_MOST_SHOWN])
            lines.append(f"{len(self.unchecked)} nodes were not checked, from: {first}")
        return "\n".join(lines)


def check_program(program: Program, values: dict[str, Any], device: Device) -> Report:
    """`program` is new, so that its plans are made for these very shapes."""
    options = program.context.options
    changed = [f"{name}={value!r}" for name, value in options.flags.changed().items()]
    report = Report(device, ", ".join([f"precision {'f16' if options.half else 'f32'}", *changed]))
    checks: dict[Stage, _StageCheck] = {}

    def watch(stage: Stage, symbols: list[int], inputs: Mapping[str, Any]) -> None:
        if stage not in checks:  # a loop's body is checked in its first pass
            # A stage that overflows a half is planned again, and only the new one counts.
            stage.run(symbols, dict(inputs), ())
            checks[stage] = _StageCheck(stage, symbols, report)
            checks[stage].run(inputs)

    results = dict(
        zip(program.outputs, program.run(values, program.output_set, watch), strict=True)
    )
    for stage, check in checks.items():
        if stage.program is program and report.ok:
            check.compare_results(results)
    return report


class _StageCheck:
    def __init__(self, stage: Stage, symbols: list[int], report: Report) -> None:
        self._stage, self._symbols, self._report = stage, symbols, report
        self._program, self._nodes = stage.program, stage.program.nodes[stage.start : stage.end]
        steps = stage.plan.steps if stage.plan else []
        self._steps = {part.out: step for step in steps for part in step.kernel.parts}
        named = ((name, stage.traced.get(name)) for node in self._nodes for name in node.outputs)
        self._stored = {n: t for n, t in named if isinstance(t, Tensor) and t in self._steps}
        self._waiting = list(dict.fromkeys(self._stored.values()))
        self._fetched: dict[Tensor, Array] = {}
        self._known: dict[str, Any] = {}
        self._has_nan = False
        halves = any(
            isinstance(x, Tensor) and x.dtype.name in _HALVES for x in stage.traced.values()
        )
        self._tolerance = 2e-2 if halves or self._program.context.options.half else 1e-3

    def run(self, values: Mapping[str, Any]) -> None:
        last_use = {name: node for node in self._nodes for name in node_reads(node)}
        for node in self._nodes:
            self._known |= self._reference(node, values)
            for name in node.outputs:
                got = self._fetch(self._stored[name], values) if name in self._stored else None
                if got is not None:
                    self._compare(name, got)
                    self._known[name] = got
            for name in node_reads(node):
                if last_use[name] is node and name not in self._program.output_set:
                    self._known.pop(name, None)

    def compare_results(self, results: Mapping[str, Any]) -> None:
        """The plain run lays out its memory differently, and joins tensors that were cut."""
        for name, got in results.items():
            if isinstance(got, np.ndarray):
                self._compare(name, got, is_new=name not in self._stored)

    def _reference(self, node: Node, values: Mapping[str, Any]) -> dict[str, Any]:
        program = self._program
        with contextlib.suppress(TexelError):
            inputs = {
                name: self._known[name] if name in self._known else program.value(name, values)
                for name in node_reads(node)
                if name in self._known or name in values or program.is_constant(name)
            }
            if len(inputs) == len(node_reads(node)) and program.is_pure(node):
                return program.context.host.run(node, {n: _wide(x) for n, x in inputs.items()})
        self._report.unchecked.append(node.label)
        return {}

    def _fetch(self, tensor: Tensor, values: Mapping[str, Any]) -> Array | None:
        """None for a tensor that was seen under another name."""
        if self._waiting and self._waiting[0] is tensor:
            totals = np.cumsum([hint(other.size) for other in self._waiting])
            count = max(1, int(np.searchsorted(totals, _ELEMENTS_AT_ONCE)))
            group, self._waiting = self._waiting[:count], self._waiting[count:]
            self._fetched |= zip(group, self._read_back(group, values), strict=True)
        return self._fetched.pop(tensor, None)

    def _read_back(self, tensors: list[Tensor], values: Mapping[str, Any]) -> list[Array]:
        engine, stage = self._program.context.engine, self._stage
        assert engine is not None and stage.plan is not None
        plan = exposing(stage.plan, tensors, engine.target)
        with contextlib.closing(InPieces(Loaded(engine, plan), plan, plan.outputs)) as executable:
            arrays = executable.run(self._symbols, stage.feeds(values), [False] * len(tensors))
        return [
            on_host(array).transpose(np.argsort(axes_in_memory(tensor)).tolist())
            for tensor, array in zip(tensors, arrays, strict=True)
        ]

    def _compare(self, name: str, got: Array, is_new: bool = True) -> None:
        problem = None
        if isinstance(self._known.get(name), np.ndarray):
            self._report.compared += is_new
            problem = _difference(_wide(got), _wide(self._known[name]), self._tolerance)
        if not self._has_nan and got.dtype.kind not in "OU" and np.isnan(got).any():
            self._has_nan = True
            problem = problem or "is the first to hold NaN; the reference does not disagree"
        if problem:
            step = self._steps[self._stored[name]] if name in self._stored else None
            nodes = step.nodes if step else [n.label for n in self._nodes if name in n.outputs]
            key = step.dispatch.shader.key if step else "none of its own"
            self._report.findings.append(Finding(name, tuple(nodes), key, problem))


def _wide(value: Any) -> Any:
    """The device sums halves in f32, and the reference would not."""
    value = on_host(value)
    is_half = isinstance(value, np.ndarray) and value.dtype.name in _HALVES
    return value.astype(np.float32) if is_half else value


def _difference(got: Array, want: Array, tolerance: float) -> str | None:
    if got.shape != want.shape:
        return f"has the shape {list(got.shape)}, not {list(want.shape)}"
    if got.dtype.kind == "f":
        ordinary = np.abs(want[np.abs(want) < _MASKS])
        scale = ordinary.mean(dtype=np.float64) if ordinary.size else 0
        wrong = ~np.isclose(got, want, tolerance, tolerance * scale + 1e-7, equal_nan=True)
    else:
        wrong = got != want
    if not wrong.any():
        return None
    at = tuple(np.argwhere(wrong)[0].tolist())
    return (
        f"differs in {np.count_nonzero(wrong):,} of {got.size:,} elements; "
        f"the first, at {list(at)}, is {got[at]!s} and should be {want[at]!s}"
    )
