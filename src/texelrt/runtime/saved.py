"""Keeps whole plans on disk, so that a later process neither traces nor plans.

One entry lists the conditions of a model's plans, and each plan has an entry of its own: JSON, and
then the bytes of those constants that are no view of the model's own.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict
from operator import itemgetter
from typing import Any

import numpy as np

from texelrt.cache import DiskCache, code_digest
from texelrt.graph.model import Graph
from texelrt.kernels import images, texels
from texelrt.kernels.storage import Linear, Paired
from texelrt.plan.flat import FlatPlan, Launch, Slot
from texelrt.plan.memory import aligned
from texelrt.primitives.types import Array
from texelrt.runtime.feeds import Feeds
from texelrt.runtime.identity import GraphContents, bytes_of
from texelrt.runtime.outline import Outline
from texelrt.runtime.replanning import NEAR, Steering
from texelrt.runtime.stage import SavedStage, Stage
from texelrt.shader.saved import SavedShader, save
from texelrt.sizes.table import Guard, Table, Tabulator

_MOST_PLANS = 16  # of one model
_MOST_HASHED_BYTES = 2**29  # beyond this, reading all the weights takes longer than planning
_MOST_FOLDED_BYTES = 2**26
_STORAGES = {
    "linear": Linear,
    "paired": Paired,
    "texture": texels.Texels,
    "image": images.ImageTexels,
}


class SavedPlans:
    def __init__(self, cache: DiskCache, graph: Graph, opsets: Mapping[str, int]) -> None:
        self._cache, self._weights = cache, GraphContents((graph, opsets))
        small = self._weights.bytes <= _MOST_HASHED_BYTES
        self._model = small and f"{code_digest()} {self._weights.digest()}"

    def _key(self, program: Outline) -> str | None:
        settings = program.context.settings()
        chosen = json.dumps([program.outputs, list(program.constants)])
        return f"plans {self._model} {settings} {chosen}" if self._model and settings else None

    def _listed(self, key: str) -> list[str]:
        return (self._cache.get(key) or b"").decode().splitlines()

    def find(self, program: Outline, values: Mapping[str, Any]) -> Stage | None:
        """The nearest plan that suits, if any is near."""
        key, suiting = self._key(program), []
        for line in self._listed(key) if key else ():
            described, rows, guards, sizes, planned = json.loads(line)
            feeds, table = Feeds.restored(described), Table(rows)
            holds = table.checker(Guard(*guard) for guard in guards)
            if (symbols := feeds.symbols(values)) is not None and holds(symbols):
                steering = Steering(table.function(sizes), planned)
                suiting.append((steering.distance(symbols), line, feeds, holds, steering))
        for distance, line, feeds, holds, steering in sorted(suiting, key=itemgetter(0)):
            if entry := distance <= NEAR and self._cache.get(f"{key} {line}"):
                end = entry.index(b"\n")
                saved, folded = json.loads(entry[:end]), np.frombuffer(entry, np.uint8)[end + 1 :]
                plan = self._read(saved, folded)
                return SavedStage(program, plan, feeds, holds, steering, saved["routes"])
        return None

    def keep(self, stage: Stage) -> None:
        key, whole = self._key(stage.program), stage.plan and stage.as_whole_run()
        if not (key and whole and stage.plan):
            return
        plan, feeds, routes = whole
        conditions, described = Tabulator(stage.plan.scope), feeds.described()
        guards, folded = conditions.guards(), bytearray()
        sizes = conditions.each(stage.plan.scope.steering or ())
        rows = conditions.table.rows + plan.sizes.rows
        if described is None or any(row[0] == "call" for row in rows):
            return
        apart = (x.array for x in plan.constants if x.array is not None)
        if sum(x.nbytes for x in apart if not self._weights.find(x)) > _MOST_FOLDED_BYTES:
            return
        text = json.dumps(self._written(plan, folded) | {"routes": routes}).encode()
        line = json.dumps([described, conditions.table.rows, guards, sizes, stage.steering.planned])
        self._cache.put(f"{key} {line}", text.ljust(aligned(len(text) + 1) - 1) + b"\n" + folded)
        lines = dict.fromkeys([line, *self._listed(key)[: _MOST_PLANS - 1]])
        self._cache.put(key, "\n".join(lines).encode())

    def _written(self, plan: FlatPlan, folded: bytearray) -> dict[str, Any]:
        numbers = {slot: at for at, slot in enumerate(plan.slots)}
        shaders = {step.shader.key: step.shader for step in plan.steps}
        return {
            "sizes": plan.sizes.rows,
            "slots": [
                vars(slot)
                | {"dtype": slot.dtype.name, "storage": _storage_text(slot.storage)}
                | {"array": None if slot.array is None else self._place(slot.array, folded)}
                for slot in numbers
            ],
            "shaders": {key: save(shader) for key, shader in shaders.items()},
            "steps": [
                vars(step)
                | {"shader": step.shader.key, "out": numbers[step.out]}
                | {"bound": [slot and numbers[slot] for slot in step.bound]}
                for step in plan.steps
            ],
            "ports": [
                [numbers[x] for x in xs] for xs in (plan.inputs, plan.constants, plan.outputs)
            ],
            "rows": [plan.stored, plan.one],
        }

    def _place(self, array: Array, folded: bytearray) -> list[Any]:
        if found := self._weights.find(array):
            return [*found, array.dtype.name, array.shape, array.strides]
        offset = len(folded)
        folded += bytes_of(array).tobytes().ljust(aligned(array.nbytes), b"\0")
        return [None, offset, array.dtype.name, array.shape, None]

    def _read(self, saved: dict[str, Any], folded: Array) -> FlatPlan:
        slots = [self._slot(fields, folded) for fields in saved["slots"]]
        shaders = {key: SavedShader(shader) for key, shader in saved["shaders"].items()}
        steps = [Launch(**_with_tuples(fields)) for fields in saved["steps"]]
        for step, fields in zip(steps, saved["steps"], strict=True):
            step.shader, step.out = shaders[fields["shader"]], slots[fields["out"]]
            step.bound = [None if at is None else slots[at] for at in fields["bound"]]
        inputs, constants, outputs = ([slots[at] for at in group] for group in saved["ports"])
        return FlatPlan(Table(saved["sizes"]), steps, inputs, constants, outputs, *saved["rows"])

    def _slot(self, fields: dict[str, Any], folded: Array) -> Slot:
        kind, storage = fields["storage"]
        slot = Slot(**_with_tuples(fields))
        slot.storage = _STORAGES[kind](**_with_tuples(storage))
        if fields["array"]:
            owner, offset, dtype, shape, strides = fields["array"]
            memory = folded if owner is None else self._weights.memory(owner)
            slot.array = np.ndarray(shape, dtype, memory, offset, strides)
        return slot


def _storage_text(storage: Any) -> list[Any]:
    kind = next(name for name, type_ in _STORAGES.items() if type(storage) is type_)
    return [kind, {k: x.name if k == "dtype" else x for k, x in asdict(storage).items()}]


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    """Undoes what JSON does to a tuple and to a type."""
    return {
        name: np.dtype(x) if name == "dtype" else tuple(x) if isinstance(x, list) else x
        for name, x in fields.items()
    }
