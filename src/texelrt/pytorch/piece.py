"""A stretch of a graph of Dynamo's, run on the device.

Such graphs take weights and sizes as arguments. A model is fast only if weights are constants, so
they are bound as such, and each call checks that they are still the same.
"""

from __future__ import annotations

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch

from texelrt.errors import OptionError, UnsupportedError
from texelrt.pytorch import nodes
from texelrt.pytorch.arrays import to_numpy, to_torch
from texelrt.pytorch.fingerprint import ambient, fingerprint
from texelrt.pytorch.owner import Owner, reason_of
from texelrt.pytorch.resident import Resident
from texelrt.pytorch.store import Bound, Store, stamp
from texelrt.pytorch.translate import Signature, Translation, exporting, translate
from texelrt.tensors.eager import unwrap
from texelrt.tensors.held import wrap

_MOST_EXPORTS = 32  # of one graph, in one process
_MOST_CHANGES = 2  # of a buffer, before it is fed like any argument
_serials = itertools.count()

# Given a node that was refused, and why: what runs the graph around it, or None.
Splitter = Callable[[Any, Any, str], Callable[..., Any] | None]


class Piece:
    def __init__(self, graph: Any, owner: Owner, name: str, split: Splitter) -> None:
        self._graph, self._owner, self._name, self._split = graph, owner, name, split
        self._serial = next(_serials)
        self._arguments = graph.graph.find_nodes(op="placeholder")
        self._results = list(graph.graph.output_node().args[0])
        self._signature = signature = _signature(list(map(nodes.value, self._arguments)))
        kinds = (self._arguments[at].meta.get(nodes.WEIGHT) for at in signature.inputs)
        self._weights = {at: kind for at, kind in enumerate(kinds) if kind}
        self._stamps: dict[int, tuple[int, int, int]] = {}
        self._changes: Counter[int] = Counter()
        self._translations: dict[str, list[Translation]] = {}
        self._stores: weakref.WeakValueDictionary[Any, Store] = weakref.WeakValueDictionary()
        self._instead: Callable[..., Any] | None = None
        self._refusal = ""

    def run(self, *arguments: Any) -> Sequence[Any]:
        owner = self._owner
        if self._instead:
            return tuple(self._instead(*arguments))
        if self._refusal:
            return self._in_pytorch(arguments, self._refusal)
        try:
            return self._on_device(arguments)
        except (OptionError, Warning):
            raise
        except _Refused as refused:
            reason = str(refused)
            if refused.node is not None:
                self._instead = self._split(self._graph, refused.node, reason)
                if self._instead:
                    return self.run(*arguments)
            lasts = refused.lasts
        except Exception as error:
            if owner.strict:
                raise
            reason, lasts = reason_of(error), True
        # If PyTorch raises too, the call was at fault, and the next one may be served.
        results = self._in_pytorch(arguments, reason)
        self._refusal = reason if lasts else ""
        return results

    def _in_pytorch(self, arguments: Sequence[Any], reason: str) -> Sequence[Any]:
        owner = self._owner
        results = () if owner.strict else self._graph.forward(*arguments)
        owner.allow(f"a graph of {self._part}", reason)
        owner.count(self._part, reason)
        return results

    @property
    def _part(self) -> str:
        return self._owner.running.part or self._name

    def _on_device(self, arguments: Sequence[Any]) -> list[Any]:
        place = self._owner.place
        inputs = [arguments[at] for at in self._signature.inputs]
        translation = self._translation(arguments, inputs)
        if translation.changed and _overlap(inputs, translation.changed):
            raise _Refused("it writes to an argument that shares memory with another", lasts=False)
        store, bound = self._bound(translation, inputs)
        values = {}
        for name, at in bound.inputs.items():
            x = inputs[at]
            if type(x) is Resident:
                values[name] = (
                    to_numpy(x.on_host()) if x.on_device is None else unwrap(x.on_device, place)
                )
            else:
                values[name] = to_numpy(x)
        changed = [inputs[at] for at in translation.changed]
        kept = (*self._kept, *(type(x) is Resident for x in changed))
        results, uploaded = store.run_bound(bound, values, kept)
        self._owner.uploaded_bytes += uploaded
        self._owner.count(self._part)
        made = [self._result(at, result) for at, result in enumerate(results[: len(self._results)])]
        for x, result in zip(changed, results[len(made) :], strict=True):
            if type(x) is Resident:
                x.replace(wrap(result, place))
            else:
                x.copy_(_like(x, result))
        return made

    @cached_property
    def _kept(self) -> list[bool]:
        return [bool(node.meta.get(nodes.KEPT)) for node in self._results]

    @cached_property
    def _orders(self) -> list[list[int] | None]:
        values = map(nodes.value, self._results)
        return [nodes.memory_order(x) if isinstance(x, torch.Tensor) else None for x in values]

    def _result(self, at: int, result: Any) -> Any:
        like = nodes.value(self._results[at])
        if not isinstance(like, torch.Tensor):
            return result.item()
        if self._kept[at]:
            return Resident(wrap(result, self._owner.place), like.dtype)
        tensor = _like(like, result)
        if order := self._orders[at]:  # the caller's `view` may count on it
            tensor = torch.empty_permuted(tensor.shape, order, dtype=like.dtype).copy_(tensor)
        return tensor if like.is_cpu else tensor.to(like.device)

    # Translating

    def _translation(self, arguments: Sequence[Any], inputs: Sequence[Any]) -> Translation:
        numbers = repr([arguments[at] for at in self._signature.numbers] + [ambient()])
        shapes = [
            x.shape if isinstance(x, torch.Tensor) else (x,)
            for x in (inputs[at] for at in self._varying)
        ]
        known = self._translations.setdefault(numbers, [])
        for at in itertools.count():
            if at == len(known):
                with self._owner.lock:
                    if at == len(known):
                        known.append(self._load_or_export(arguments, numbers, at))
            translation = known[at]
            if translation.refusal:
                culprit = translation.culprit
                node = None if culprit is None else list(self._graph.graph.nodes)[culprit]
                raise _Refused(translation.refusal, node)
            if translation.fits(shapes):
                return translation
        raise AssertionError

    @cached_property
    def _varying(self) -> list[int]:
        """Dynamo's guards vouch for the other inputs."""
        return [at for at, axes in enumerate(self._signature.axes) if axes]

    def _load_or_export(self, arguments: Sequence[Any], numbers: str, ordinal: int) -> Translation:
        owner, signature = self._owner, self._signature
        if sum(map(len, self._translations.values())) >= _MOST_EXPORTS:
            raise _Refused("a number that it takes as a constant keeps changing")
        if not all(map(_can_cross, map(nodes.value, self._arguments + self._results))):
            raise _Refused("it takes or gives something that is no plain tensor and no number")
        traced = [nodes.value(self._arguments[at]) for at in signature.inputs]
        key = fingerprint(self._graph, signature, list(map(_kind, traced)), numbers, ordinal)
        translation = Translation.load(owner.cache, key) if key else None
        if translation is None:
            written = [at for at, x in enumerate(traced) if nodes.was_written(x)]
            with exporting(f"{self._part} ({len(self._graph.graph.nodes):,} nodes)"):
                translation = translate(self._graph, signature, arguments, written)
            owner.exports += 1
            if key:
                translation.save(owner.cache, key)
        if not translation.refusal:
            translation.bounds = [translation.bounds[at] for at in self._varying]
        return translation

    # Weights

    def _bound(self, translation: Translation, inputs: Sequence[Any]) -> tuple[Store, Bound]:
        weights = {at: inputs[at] for at in self._weights if at not in translation.changed}
        try:
            key = self._serial, id(translation), *map(stamp, weights.values())
        except RuntimeError:  # a tensor that was made in inference mode does not count its changes
            self._weights = {
                at: x for at, x in self._weights.items() if not inputs[at].is_inference()
            }
            if weights.keys() <= self._weights.keys():
                raise
            return self._bound(translation, inputs)
        store = self._stores.get(key)
        if store and (bound := store.bound.get(key)) and bound.is_alive():
            return store, bound
        with self._owner.lock:
            if self._free_restless(weights):
                return self._bound(translation, inputs)
            store = self._stores[key] = self._owner.store_for(list(weights.values()))
            return store, store.bound.get(key) or store.bind(key, translation.model, weights)

    def _free_restless(self, weights: dict[int, Any]) -> bool:
        """Each change uploads all the weights again, so a buffer that keeps changing is fed."""
        for at, weight in weights.items():
            before, self._stamps[at] = self._stamps.get(at), stamp(weight)
            if self._weights[at] == "buffer" and before not in (None, self._stamps[at]):
                self._changes[at] += 1
        restless = {at for at in weights if self._changes[at] >= _MOST_CHANGES}
        self._weights = {at: kind for at, kind in self._weights.items() if at not in restless}
        return bool(restless)


class _Refused(UnsupportedError):
    def __init__(self, reason: str, node: Any = None, lasts: bool = True) -> None:
        super().__init__(reason)
        self.node, self.lasts = node, lasts


def _signature(traced: Sequence[Any]) -> Signature:
    def changing(x: Any) -> list[int]:
        return [at for at, size in enumerate(getattr(x, "shape", [x])) if _symbol(size) is not None]

    tensors = {at: x for at, x in enumerate(traced) if isinstance(x, torch.Tensor)}
    axes = {_symbol(x.shape[axis]): (at, axis) for at, x in tensors.items() for axis in changing(x)}
    symbols = {at: _symbol(x) for at, x in enumerate(traced) if _symbol(x) is not None}
    sizes = {at: axes[symbol] for at, symbol in symbols.items() if symbol in axes}
    inputs = sorted(tensors.keys() | symbols.keys() - sizes.keys())
    numbers = [at for at in range(len(traced)) if at not in tensors and at not in symbols]
    return Signature(inputs, [changing(traced[at]) for at in inputs], sizes, numbers)


def _symbol(size: Any) -> Any:
    return (
        size.node.expr if isinstance(size, torch.SymInt) and size.node.expr.free_symbols else None
    )


def _kind(x: Any) -> str:
    if not isinstance(x, torch.Tensor):
        return "int"
    shape = [nodes.hint(size) if _symbol(size) is None else None for size in x.shape]
    return f"{x.dtype} {x.device} {shape} {nodes.memory_order(x)}"


def _can_cross(x: Any) -> bool:
    if isinstance(x, torch.Tensor):
        is_plain = isinstance(x, torch._subclasses.FakeTensor) and not x.is_quantized
        return is_plain and x.layout == torch.strided
    return isinstance(x, nodes.NUMBERS)


def _overlap(inputs: Sequence[Any], changed: Sequence[int]) -> bool:
    def memory(x: Any) -> object:
        if type(x) is Resident:
            return id(x) if x.on_device is not None else memory(x.on_host())
        return x.untyped_storage().data_ptr() or object() if isinstance(x, torch.Tensor) else None

    memories = list(map(memory, inputs))
    counts = Counter(memories)
    return any(counts[memories[at]] > 1 for at in changed)


def _like(like: Any, array: Any) -> Any:
    tensor = to_torch(array)
    tensor = torch.view_as_complex(tensor) if like.is_complex() else tensor
    if tensor.dtype != like.dtype or tensor.ndim != like.ndim:
        raise UnsupportedError(
            f"the export gives {tensor.dtype}{list(tensor.shape)} for {_kind(like)}"
        )
    return tensor
