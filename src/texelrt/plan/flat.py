"""A plan as plain data: all that a back end reads. Every size is a row of the plan's table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from texelrt.errors import TexelError
from texelrt.primitives.types import Array, DType
from texelrt.shader.ir import Shader
from texelrt.sizes.table import Table


@dataclass(eq=False)
class Slot:
    """A stored tensor: an input, a constant, or else one that a step writes."""

    shape: tuple[int, ...]
    dtype: DType
    storage: Any
    order: tuple[int, ...]  # its axes in memory, from the outermost
    bytes: int
    edges: tuple[int, ...]  # of its texture, if it lies in one
    name: str | None = None  # of an input. One that is written in place is several slots.
    array: Array | None = None  # of a constant

    @property
    def computed(self) -> bool:
        return self.name is None and self.array is None


@dataclass(eq=False)
class Launch:
    """One dispatch, or one draw."""

    shader: Shader
    bound: Sequence[Slot | None]  # for each of the shader's bindings. None is its status word.
    out: Slot
    uniforms: tuple[int, ...]
    grid: tuple[int, ...]
    work: int  # a rough cost, in operations
    errors: Sequence[str]  # the message for each value of the status word, from 1
    turns: int | None = None  # of the loop that it is in. Other steps lie between two loops.

    @property
    def slots(self) -> list[Slot]:
        return [slot for slot in self.bound if slot]


@dataclass(eq=False)
class FlatPlan:
    sizes: Table
    steps: list[Launch]
    inputs: list[Slot]
    constants: list[Slot]
    outputs: list[Slot]  # stored in row-major order
    stored: int  # the bytes that the kernels write
    one: int  # the row of the number 1

    @property
    def slots(self) -> list[Slot]:
        used = (slot for step in self.steps for slot in (*step.slots, step.out))
        return list(dict.fromkeys([*self.inputs, *self.constants, *used, *self.outputs]))

    @property
    def spans(self) -> list[tuple[range, int]]:
        """The steps of each loop and those between, with how many times they run."""
        spans, start = [], 0
        for turns, steps in groupby(step.turns for step in self.steps):
            stop = start + len(list(steps))
            spans.append((range(start, stop), self.one if turns is None else turns))
            start = stop
        return spans


class Reported(TexelError):
    """Steps set their status words. Whoever made the plan knows which nodes those are."""

    def __init__(self, codes: dict[int, int]) -> None:
        super().__init__("a kernel reported a fault")
        self.codes = {step: code for step, code in codes.items() if code}
