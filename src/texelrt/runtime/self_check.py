"""Runs known answers through a device and driver that are new, before any model relies on them."""

from __future__ import annotations

import json
import platform
import warnings
from contextlib import closing
from dataclasses import astuple, dataclass, replace

import numpy as np

from texelrt import backends
from texelrt.backends.base import Device, Engine, Options
from texelrt.backends.faults import LostDevice, RefusedShader
from texelrt.cache import DiskCache, code_digest
from texelrt.errors import DeviceError
from texelrt.flags import FEATURES, Flags
from texelrt.graph.model import Graph, Node, Port
from texelrt.host.nodes import Host
from texelrt.kernels.compute import ComputeTarget
from texelrt.plan.status import Overflow
from texelrt.primitives.types import Array
from texelrt.runtime.context import Context
from texelrt.runtime.program import Program

PLAIN = "plain"  # the path that is left with every feature off
# What to turn off, the least loss first. Matrix units need both of the others, and go with either.
_RETREATS = ((), ("cooperative_matrix",), ("subgroups",), ("f16",), ("subgroups", "f16"))
_OPSET = 21
_EXACT = Node("MatMul", ["x", "v"], ["exact"], opset=_OPSET)
# Of a result's largest value. Halves may be rounded in either direction.
_TOLERANCES = {"normed": 1e-2, "exact": 1e-4, "whole": 0}

_verdicts: dict[str, Verdict] = {}


@dataclass(frozen=True)
class Verdict:
    failed: tuple[str, ...] = ()  # features, or PLAIN alone
    problem: str = ""
    exact_sums: bool = True  # of matrix units. Vulkan leaves their precision open


def open_engine(device: Device, options: Options) -> Engine:
    """An engine that uses only what the device gets right."""
    if why := refusal(device, options.flags):
        raise DeviceError(f"{device.name} cannot be used on {device.backend}: {why}")
    found = verdict(device, options.flags) if options.flags.self_check else Verdict()
    if found.failed:
        warnings.warn(
            f"{device.name} failed its self check on {device.backend}, so it runs without "
            f"{' and '.join(found.failed)}: {found.problem}. A newer driver may cure that",
            stacklevel=4,
        )
        options = options.without(found.failed)
    engine = backends.backend_module(device.backend).open_engine(device, options)
    if not found.exact_sums:
        engine.target.capabilities = replace(engine.target.capabilities, exact_sums=False)
    return engine


def refusal(device: Device, flags: Flags) -> str | None:
    """Why nothing that the device computes can be trusted, if that is so."""
    if not flags.self_check or PLAIN not in (found := verdict(device, flags)).failed:
        return None
    return (
        f"it failed its self check with every fast path off: {found.problem}. Update its driver "
        "or choose another back end; self_check=False skips the check"
    )


def verdict(device: Device, flags: Flags, afresh: bool = False) -> Verdict:
    """What `flags` disable is not tried, since it may be what crashes the driver."""
    cache, off = DiskCache(flags.cache_dir), flags.disable.intersection(FEATURES)
    # Part of a driver comes with the system, and on macOS all of it.
    driver = device.backend, device.name, device.driver, device.features, platform.release()
    key = f"self check {code_digest()} {driver} {sorted(off)}"
    if not afresh and key in _verdicts:
        return _verdicts[key]
    if not afresh and (saved := cache.get(key)):
        failed, problem, exact_sums = json.loads(saved)
        found = Verdict(tuple(failed), problem, exact_sums)
    else:
        found = _judge(device, off)
        if PLAIN not in found.failed:  # one bad moment must not ban a device for good
            cache.put(key, json.dumps(astuple(found)).encode())
    _verdicts[key] = found
    return found


def outcomes(device: Device, flags: Flags, found: Verdict) -> dict[str, str]:
    """What became of each path, in words."""
    off = flags.disable.intersection(FEATURES)
    tried, kept = _in_use(device, off), _in_use(device, off.union(found.failed))

    def outcome(path: str) -> str:
        if path in found.failed:
            return f"FAILED: {found.problem}"
        if path != PLAIN and path not in tried:
            return "disabled" if path in device.features else "not offered"
        sound = PLAIN not in found.failed and path in (PLAIN, *kept)
        return "passed" if sound else "off, since it needs a path that failed"

    return {path: outcome(path) for path in (PLAIN, *FEATURES)}


def _judge(device: Device, off: frozenset[str]) -> Verdict:
    problem = ""
    for retreat in filter(_in_use(device, off).issuperset, _RETREATS):
        found = _problem(device, off.union(retreat))
        if not found:
            has_matrices = "cooperative_matrix" in _in_use(device, off.union(retreat))
            return Verdict(retreat, problem, not has_matrices or _sums_are_exact(device))
        problem = found
    return Verdict((PLAIN,), problem)


def _in_use(device: Device, off: frozenset[str]) -> set[str]:
    return set(device.features) - off - ({"cooperative_matrix"} if off else set())


class _Context(Context):
    def __init__(self, engine: Engine, options: Options) -> None:
        super().__init__(engine, options, True, Host({"": _OPSET}))
        self._precision.large_factors.add(_EXACT.label)  # which keeps it off the matrix units

    def widen(self, overflow: Overflow) -> None:
        """No value here is large, and planning again with floats would hide the fault."""
        raise overflow


def _problem(device: Device, off: frozenset[str]) -> str | None:
    return _failure(device, off, *_known_case())


def _sums_are_exact(device: Device) -> bool:
    """A large product's sums stay whole in the matrices, so those of this small one must too."""
    return _failure(device, frozenset(), *_integer_case(), splits_sums=False) is None


def _failure(
    device: Device,
    off: frozenset[str],
    graph: Graph,
    feeds: dict[str, Array],
    answers: dict[str, Array],
    splits_sums: bool = True,
) -> str | None:
    """Other errors, such as a lack of memory, say nothing of the driver, and are raised."""
    options = Options(Flags(cache_dir="", disable=off), half=True)
    try:
        with (
            closing(backends.backend_module(device.backend).open_engine(device, options)) as engine,
            closing(Program(_Context(engine, options), graph, feeds, list(answers))) as program,
        ):
            if isinstance(engine.target, ComputeTarget):
                engine.target.splits_sums = splits_sums
            results = program.run(dict(feeds), answers)
    except LostDevice:
        return "the device was lost"
    except Overflow:
        return "it took a small value for one that overflows"
    except RefusedShader as error:
        return str(error)
    for (name, want), got in zip(answers.items(), results, strict=True):
        wrong = ~(np.abs(got - want) <= _TOLERANCES[name] * np.abs(want).max())
        if wrong.any():
            return f"{wrong.sum():,} of {wrong.size:,} known answers came out wrong"
    return None


def _known_case() -> tuple[Graph, dict[str, Array], dict[str, Array]]:
    """A product on matrix units whose result is stored in halves, and a norm that shuffles.

    A second product is the one that f32 uses. No size fills its tiles, and halves hold each input.
    """
    generator = np.random.default_rng(0)
    shapes = (72, 88), (88, 136), (88, 40)
    x, w, v = (generator.integers(-1024, 1024, shape) / 1024 for shape in shapes)
    product = x @ w
    centred = product - product.mean(axis=1, keepdims=True)
    normed = centred / np.sqrt(centred.var(axis=1, keepdims=True) + 1e-5)
    nodes = [
        Node("MatMul", ["x", "w"], ["product"], opset=_OPSET),
        Node("LayerNormalization", ["product", "scale"], ["normed"], opset=_OPSET),
        _EXACT,
    ]
    answers = {"normed": normed, "exact": x @ v}
    weights = {"w": w, "v": v, "scale": np.ones(w.shape[1])}
    graph = Graph(
        nodes,
        [_port("x", x)],
        [_port(name, answer) for name, answer in answers.items()],
        {name: weight.astype(np.float32) for name, weight in weights.items()},
    )
    return graph, {"x": x.astype(np.float32)}, answers


def _integer_case() -> tuple[Graph, dict[str, Array], dict[str, Array]]:
    """Sums of either sign that come close to 2**24, and then take small terms or cancel."""
    generator, depth = np.random.default_rng(0), 288
    x, w = generator.integers(250, 256, (64, depth)), generator.integers(250, 256, (depth, 64))
    x[:, 256:], w[256:] = x[:, 256:] - 250, w[256:] - 250
    x[::2] = generator.integers(0, 256, (32, depth))
    w[:, ::4] = generator.integers(0, 256, (depth, 16))
    zeros = np.resize([128, 0, 255, 0], 64)
    w[:, 2::4] = 255 - w[:, 2::4]
    node = Node("MatMulInteger", ["x", "w", "", "zeros"], ["whole"], opset=_OPSET)
    graph = Graph(
        [node],
        [Port("x", "tensor(uint8)", np.dtype(np.uint8), x.shape)],
        [Port("whole", "tensor(int32)", np.dtype(np.int32), (64, 64))],
        {"w": w.astype(np.uint8), "zeros": zeros.astype(np.uint8)},
    )
    return graph, {"x": x.astype(np.uint8)}, {"whole": x @ (w - zeros)}


def _port(name: str, like: Array) -> Port:
    return Port(name, "tensor(float)", np.dtype(np.float32), like.shape)
