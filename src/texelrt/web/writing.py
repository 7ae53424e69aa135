"""Writes plans and weights in the format that `player/format.d.ts` describes."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from texelrt.backends.buffers import weight_bytes, weight_key, weight_pieces, write_pieces
from texelrt.backends.gl import packing
from texelrt.kernels.texels import Texels
from texelrt.plan.flat import Launch, Slot
from texelrt.plan.pieces import Cuts
from texelrt.plan.plan import Step
from texelrt.plan.status import Overflow, failure
from texelrt.primitives.tensor import Tensor
from texelrt.primitives.types import Array
from texelrt.runtime.outline import DRAW
from texelrt.shader.ir import Shader
from texelrt.web.planning import WebPlan

DATA = "data"  # the folder of the files that are named by their content
PIECE_BYTES = 2**23  # the strictest of the common hosts takes 20 MB
_ALIGNMENT = 16

Json = dict[str, Any]


def write_data(folder: Path, content: bytes | bytearray, suffix: str) -> Json:
    digest = hashlib.sha256(content).hexdigest()
    path = f"{DATA}/{digest[:32]}.{suffix}"
    (folder / path).write_bytes(content)
    return {"path": path, "bytes": len(content), "sha256": digest}


class WeightWriter:
    """Packs each weight once, as the device will hold it, and cuts them all into files."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._numbers: dict[Hashable, tuple[int, Slot]] = {}  # the key is the array's address
        self._piece, self._parts = bytearray(), list[list[int]]()
        self.weights: list[Json] = []
        self.pieces: list[Json] = []

    def add(self, slot: Slot) -> int:
        key = weight_key(slot)
        if key not in self._numbers:
            rows = _packed(slot)
            self._append(len(self.weights), rows)
            self._numbers[key] = len(self.weights), slot
            self.weights.append({"bytes": rows.size})
            if isinstance(slot.storage, Texels):
                texel = slot.storage.texel_bytes
                self.weights[-1] |= {"texel": texel, "grid": [rows.shape[1] // texel, len(rows)]}
        return self._numbers[key][0]

    def _append(self, weight: int, rows: Array) -> None:
        """A file holds whole rows, so the player can upload it without waiting for the next."""
        done, row = 0, rows.shape[1]
        while done < len(rows):
            if len(self._piece) + row > PIECE_BYTES:
                self.flush()
            part = rows[done : done + (PIECE_BYTES - len(self._piece)) // row]
            self._parts.append([weight, done * row, len(self._piece), part.size])
            self._piece += part.tobytes() + bytes(-part.size % _ALIGNMENT)
            done += len(part)

    def flush(self) -> None:
        if self._parts:
            self.pieces.append(
                write_data(self._folder, self._piece, "bin") | {"parts": self._parts}
            )
            self._piece, self._parts = bytearray(), []


def _packed(slot: Slot) -> Array:
    """Its bytes, in rows."""
    assert slot.array is not None
    if isinstance(slot.storage, Texels):
        return packing.pack(slot.array, slot.storage)
    data = np.zeros(weight_bytes(slot), np.uint8)
    write_pieces(data, weight_pieces(slot))
    return data.reshape(-1, _ALIGNMENT)


class PlanWriter:
    def __init__(
        self, folder: Path, inputs: Sequence[str], source: Callable[[Shader], str]
    ) -> None:
        self._folder, self._source = folder, source
        self._inputs = {DRAW: -1} | {name: at for at, name in enumerate(inputs)}
        self._weights = WeightWriter(folder)
        self._shaders: dict[str, Json] = {}
        self.plans: list[Json] = []

    def add(self, web: WebPlan) -> None:
        plan, flat = web.plan, web.flat
        numbers = {slot: at for at, slot in enumerate(flat.slots)}
        written = dict(zip(plan.outputs, map(numbers.__getitem__, flat.outputs), strict=True))
        inputs = [
            {
                "input": self._inputs[str(slot.name)],
                "slot": numbers[slot],
                "starts": _starts(plan.cuts.windows.get(tensor, ()), tensor.rank),
            }
            for tensor, slot in zip(plan.inputs, flat.inputs, strict=True)
        ]
        outputs = [
            {
                "shape": shape,
                "parts": [
                    {"slot": written[leaf], "starts": starts}
                    for leaf, starts in _leaves(plan.cuts, tensor, [0] * tensor.rank)
                    if not tensor.empty
                ],
            }
            for tensor, _, shape in web.outputs.values()
        ]
        steps = [self._step(*pair, numbers) for pair in zip(flat.steps, plan.steps, strict=True)]
        self.plans.append(
            {
                "sizes": web.sizes.rows,
                "guards": web.guards,
                "slots": list(map(self._slot, numbers)),
                "steps": steps,
                "inputs": inputs,
                "outputs": outputs,
            }
        )

    def finish(self) -> Json:
        """Gives this back end's part of the manifest."""
        self._weights.flush()
        text = json.dumps({"shaders": self._shaders, "plans": self.plans}, separators=(",", ":"))
        return {
            "program": write_data(self._folder, text.encode(), "json"),
            "weights": self._weights.weights,
            "pieces": self._weights.pieces,
        }

    def _slot(self, slot: Slot) -> Json:
        if slot.array is not None:
            return {"weight": self._weights.add(slot)}
        storage = slot.storage
        fields = {"shape": slot.shape, "type": storage.dtype.name, "bytes": slot.bytes}
        if isinstance(storage, Texels):
            layout = {"axes": storage.axes, "packed": storage.packed}
            return fields | layout | {"texel": storage.texel_bytes, "grid": slot.edges}
        return fields

    def _step(self, launch: Launch, step: Step, numbers: dict[Slot, int]) -> Json:
        shader = launch.shader
        if shader.key not in self._shaders:
            bindings = [{"name": m.name, "writes": m.writable} for m in shader.bindings]
            self._shaders[shader.key] = {"source": self._source(shader), "bindings": bindings}
        return {
            "shader": shader.key,
            "slots": [numbers[slot] if slot else None for slot in launch.bound],
            "uniforms": launch.uniforms,
            "grid": launch.grid,
            "work": launch.work,
            "errors": [_message(step, code + 1) for code in range(len(launch.errors))],
        }


def _message(step: Step, code: int) -> str:
    error = failure([step], [code])
    return f"{error}; export the model in f32" if isinstance(error, Overflow) else str(error)


def _starts(windows: Sequence[Any], rank: int) -> list[int]:
    starts = [0] * rank
    for window in windows:
        starts[len(window) - 1] += window[-1].start
    return starts


def _leaves(cuts: Cuts, tensor: Tensor, starts: list[int]) -> Iterator[tuple[Tensor, list[int]]]:
    """The stored pieces of an output, and where each starts."""
    pieces = cuts.pieces.get(tensor)
    if pieces is None:
        yield tensor, starts
        return
    for start, part in zip(pieces.starts, pieces.parts, strict=True):
        moved = [at + start * (axis == pieces.axis) for axis, at in enumerate(starts)]
        yield from _leaves(cuts, part, moved)
