"""`texelrt.jit`: a function of tensors, traced once and planned as one model."""

from __future__ import annotations

import copy
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from types import MethodType
from typing import Any, Self, overload

import numpy as np

from texelrt import flags
from texelrt.backends import forks
from texelrt.backends.base import Device, Options, Stats
from texelrt.backends.locks import holding
from texelrt.diagnose.profile import Profile, time_stage
from texelrt.errors import InputError, OptionError, TexelError
from texelrt.graph.model import Graph, Port
from texelrt.graph.rewrite import rewrite
from texelrt.runtime.program import Watch
from texelrt.runtime.results import owned
from texelrt.runtime.saved import SavedPlans
from texelrt.runtime.session import Runner, chosen_device, is_half
from texelrt.sizes.size import Dim
from texelrt.sizes.table import checker, evaluator
from texelrt.tensors import dispatch, trees
from texelrt.tensors.eager import unwrap
from texelrt.tensors.held import Held, Placement, host_array, wrap
from texelrt.tensors.integers import TracedInt
from texelrt.tensors.operators import OPSET
from texelrt.tensors.state_use import StateUse
from texelrt.tensors.stateful import Stateful, lock_of
from texelrt.tensors.tensor import Tensor
from texelrt.tensors.trace import Captured, Trace, current

_WORTH_SAVING = 100  # nodes; fewer are planned as fast as they are hashed and read
_MOST_TRACES = 16  # of one function
_LARGEST_INT = 2**31 - 2
# Merging products copies their weights, which is not done to a function that has more than this.
_MOST_COPIED_BYTES = 32 * 2**20
_BYTE = b"\0"
_NONE: frozenset[str] = frozenset()


class Arguments:
    """A call's arguments, sorted into what chooses a trace and what a run is fed."""

    __slots__ = ("feeds", "key", "leaves", "sizes", "states", "structure")

    def __init__(self, leaves: list[Any], structure: Hashable, place: Placement) -> None:
        self.leaves, self.structure = leaves, structure
        self.feeds: list[Any] = []
        self.sizes: list[int] = []
        self.states: list[Stateful] = []
        key: list[Any] = [structure]
        for leaf in leaves:
            if isinstance(leaf, Stateful):
                self.states.append(leaf)
                key.append(leaf._kind)
                continue
            if isinstance(leaf, Held):
                data = unwrap(leaf, place)
            elif _is_size(leaf):
                # An array that takes no memory: only its length is read.
                self.feeds.append(np.ndarray((int(leaf) + 1,), bool, _BYTE, 0, (0,)))
                self.sizes.append(int(leaf) + 1)
                key.append(type(leaf))
                continue
            elif _is_array(leaf):
                data = host_array(leaf)
            else:
                key.append((type(leaf), leaf.hex() if isinstance(leaf, float) else leaf))
                continue
            self.feeds.append(data)
            self.sizes += data.shape
            key.append((len(data.shape), data.dtype))
        self.key = tuple(key)


def _is_size(leaf: Any) -> bool:
    return (type(leaf) is int or isinstance(leaf, np.integer)) and 0 <= int(leaf) <= _LARGEST_INT


def _is_array(leaf: Any) -> bool:
    return hasattr(type(leaf), "__array__") and not isinstance(leaf, np.integer | str)


class Variant:
    """One trace of a function, which serves the calls whose sizes meet its guards."""

    def __init__(self, function: Callable[..., Any], call: Arguments, weights: Captured) -> None:
        trace = Trace(weights)
        token = current.set(trace)
        try:
            stand_ins = _stand_ins(call, trace)
            args, kwargs = trees.rebuild(call.structure, iter(stand_ins))
            leaves: list[Any] = []
            self._structure = trees.flatten(function(*args, **kwargs), leaves)
            self._leaves = [_output(leaf, trace) for leaf in leaves]
        finally:
            current.reset(token)
        self.inputs = list(trace.fed)
        self.count = len(trace.graph.outputs)  # the outputs after these are the states'
        self.states = StateUse(trace, [x for x in stand_ins if isinstance(x, Stateful)])
        self.outputs = tuple(port.name for port in trace.graph.outputs)
        self.for_host = frozenset(self.outputs[: self.count])
        self.serves = checker(trace.scope)
        trace.graph.inputs = self._ports(trace, call.sizes) + self.states.ports
        small = sum(x.nbytes for x in trace.graph.constants.values()) <= _MOST_COPIED_BYTES
        self.graph = rewrite(trace.graph) if small else trace.graph

    def result(self, outputs: Sequence[Any], sizes: list[int]) -> Any:
        if self._structure is None and outputs:
            return outputs[0]
        leaves = iter(outputs)
        return trees.rebuild(self._structure, (make(leaves, sizes) for make in self._leaves))

    def _ports(self, trace: Trace, sizes: list[int]) -> list[Port]:
        """Declares the sizes that the function fixes or equates, as an exporter would.

        They are found by trying others. A wrong guess costs a plan, never a result.
        """

        def may_change(chosen: Sequence[int]) -> bool:
            size = sizes[chosen[0]]
            return any(
                self.serves([other if at in chosen else old for at, old in enumerate(sizes)])
                for other in (size + 1, size - 1, size * 2, size // 2)
                if other > 0
            )

        axes = [axis for kind in trace.fed.values() for axis in range(len(kind.dims))]
        tied = {at for at in range(len(sizes)) if not may_change([at])}

        @functools.cache
        def change_together(size: int, axis: int | None) -> bool:
            return may_change([at for at in tied if sizes[at] == size and axis in (None, axes[at])])

        def declared(at: int) -> int | str | None:
            if at not in tied:
                return None
            names = (f"{sizes[at]}/{x}" for x in (None, axes[at]) if change_together(sizes[at], x))
            return next(names, sizes[at])

        places = iter(range(len(sizes)))
        return [
            Port(name, "", kind.dtype, tuple(declared(next(places)) for _ in kind.dims))
            for name, kind in trace.fed.items()
        ]


def _stand_ins(call: Arguments, trace: Trace) -> list[Any]:
    feeds, stand_ins = iter(call.feeds), []
    for leaf in call.leaves:
        if isinstance(leaf, Stateful):
            leaf = leaf._stand_in(trace)
        elif isinstance(leaf, Held) or _is_size(leaf) or _is_array(leaf):
            data = next(feeds)
            dims: list[Dim] = list(map(trace.scope.symbol, data.shape))
            if _is_size(leaf):
                leaf = trace.integer(dims[0], getattr(leaf, "dtype", None))
            else:
                leaf = trace.input(dims, data.dtype)
        stand_ins.append(leaf)
    return stand_ins


def _output(leaf: Any, trace: Trace) -> Callable[[Any, list[int]], Any]:
    """How each call makes this part of the result, from its outputs and its sizes."""
    if isinstance(leaf, Stateful):
        leaf = trace.read(leaf)
    if isinstance(leaf, Tensor | np.ndarray):
        trace.output(leaf)
        return lambda outputs, sizes: next(outputs)
    if not isinstance(leaf, TracedInt):
        return lambda outputs, sizes: leaf
    if leaf.unknown:
        trace.output(dispatch.op("Squeeze", dispatch.ints([leaf])))
        return lambda outputs, sizes: next(outputs)
    evaluate = evaluator(trace.scope, [leaf.dim])
    return lambda outputs, sizes: evaluate(sizes)[0]


class Jitted:
    """A function that `jit` made. All its traces share one hold on a device, and its weights."""

    def __init__(
        self, function: Callable[..., Any], options: dict[str, Any], place: Placement | None = None
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options
        self._place = place
        self._runner: Runner | None = None
        self._variants: dict[Hashable, list[Variant]] = {}
        self._kept: list[tuple[Hashable, Variant]] = []  # the oldest is first
        self._weights, self._lock, self._closed = Captured(), threading.RLock(), False
        forks.renew_lock(self, "_lock")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current.get():  # it becomes a part of the function that calls it
            return self._function(*args, **kwargs)
        return self._call(args, kwargs, True)

    def numpy(self, *args: Any, **kwargs: Any) -> Any:
        """Calls it, and gives NumPy's arrays for tensors. They come back in the same submit."""
        return self._call(args, kwargs, False)

    def profile(self, *args: Any, **kwargs: Any) -> Profile:
        """Calls it, and times each kernel on the device."""
        profile = Profile()
        with self._lock:
            call, variant, values = self._prepare(args, kwargs)
            if self._runner and variant.outputs:
                watch: Watch = lambda *at: profile.kernels.extend(time_stage(*at))  # noqa: E731
                self._run(call, variant, values, False, watch)
        return profile

    @property
    def stats(self) -> Stats:
        """The counts as they are now."""
        return copy.copy(self._runner.context.stats) if self._runner else Stats()

    @property
    def device(self) -> Device | None:
        """None until the first call."""
        return self._place.device if self._place else None

    def close(self) -> None:
        """Gives back the memory on the device, and lets go of the weights."""
        self._closed = True
        with self._lock:
            if self._runner:
                self._runner.close()
            self._variants, self._kept = {}, []
            self._weights.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], on_device: bool) -> Any:
        with self._lock:
            call, variant, values = self._prepare(args, kwargs)
            results = self._run(call, variant, values, on_device) if variant.outputs else []
        results = owned(results, set(map(id, call.feeds)))
        if on_device:
            results = [wrap(result, self._place) for result in results]
        return variant.result(results, call.sizes)

    def _run(
        self,
        call: Arguments,
        variant: Variant,
        values: dict[str, Any],
        on_device: bool,
        watch: Watch | None = None,
    ) -> list[Any]:
        runner, place, states = self._runner, self._place, variant.states
        assert runner and place
        for_host = _NONE if on_device else variant.for_host

        def run() -> list[Any]:
            return runner.run_as(variant.outputs, values, for_host, watch)

        if not states.ports:
            return run()
        context = runner.context
        results = holding(
            lock_of(place.device), states.run, call.states, place, context, values, run
        )
        return results[: variant.count]

    def _prepare(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Arguments, Variant, dict[str, Any]]:
        if self._closed:
            raise TexelError("the jitted function is closed")
        leaves: list[Any] = []
        structure = trees.flatten((args, kwargs), leaves)
        self._place = self._place or self._placed(leaves)
        call = Arguments(leaves, structure, self._place)
        try:
            variants = self._variants.get(call.key, ())
        except TypeError as error:
            raise InputError(
                "a jitted function takes tensors, arrays, lists, tuples and dicts of them, and "
                f"other values that can be hashed: {error}"
            ) from None
        for variant in variants:
            if variant.serves(call.sizes):
                break
        else:
            variant = self._trace(call, self._place)
        return call, variant, dict(zip(variant.inputs, call.feeds, strict=True))

    def _placed(self, leaves: list[Any]) -> Placement:
        """Its own options come first, then those of a `using` block, then the arguments' device."""
        options, (_, half, strict) = self._options, dispatch.using.get()
        strict = options.get("strict", strict)
        wanted = options.get("backend", "auto"), options.get("device")
        if wanted == ("auto", None):
            device = dispatch.device_for(leaves, strict, flags.among(options))
        else:
            device = chosen_device(*wanted, strict, flags.among(options))
        half = is_half(options["precision"]) if "precision" in options else half
        return Placement(device, flags.among(options), half, strict)

    def _trace(self, call: Arguments, place: Placement) -> Variant:
        variant = Variant(self._function, call, self._weights)
        kept = [*self._kept[1 - _MOST_TRACES :], (call.key, variant)]
        graph = Graph([], [], [], {})
        for _, each in kept:
            graph.nodes += each.graph.nodes
            graph.inputs += each.graph.inputs
            graph.outputs += each.graph.outputs
            graph.constants |= each.graph.constants
        options, opsets, saved = Options(place.flags, place.half), {"": OPSET}, None
        if len(variant.graph.nodes) >= _WORTH_SAVING and options.cache.folder:
            saved = SavedPlans(options.cache, graph, opsets)
        if self._runner:
            self._runner.replace_graph(graph, saved)
        else:
            self._runner = Runner(
                graph,
                opsets,
                place.device,
                options,
                place.strict,
                saved,
                bool(variant.states.ports),
            )
        variants: dict[Hashable, list[Variant]] = {}
        for key, each in reversed(kept):
            variants.setdefault(key, []).append(each)
        self._kept, self._variants = kept, variants
        return variant


@overload
def jit(function: Callable[..., Any], /, **options: Any) -> Jitted: ...
@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Traces `function` at its first call, and runs it from then on as one fused model.

    It takes a session's options, and is a decorator with or without them. Sizes are data, and so
    is an int that only sizes or indexes. Arrays that the function closes over are weights: they
    are uploaded once, and must not change afterwards.
    """
    flags.among(options)
    is_half(options.get("precision", "f32"))
    if function is None:
        return functools.partial(jit, **options)
    if not callable(function):
        raise OptionError(f"jit takes a function, not {type(function).__name__}")
    return Jitted(function, options)
