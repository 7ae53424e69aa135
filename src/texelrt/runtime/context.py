"""What all the graphs of one session share."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any
from weakref import WeakSet

import numpy as np

from texelrt.backends.base import Engine, Options
from texelrt.graph.model import Node
from texelrt.host.nodes import Host
from texelrt.plan.folding import ConstantFolder, array_key
from texelrt.plan.plan import Plan, Step, make_plan
from texelrt.plan.precision import Precision
from texelrt.plan.status import Overflow
from texelrt.plan.updates import Updates
from texelrt.primitives.tensor import Tensor
from texelrt.runtime.loading import Loaded
from texelrt.runtime.replanning import Replanner
from texelrt.sizes.size import Scope

_MOST_NAMED = 6


class Context:
    def __init__(self, engine: Engine | None, options: Options, strict: bool, host: Host) -> None:
        self.engine, self.options, self.strict, self.host = engine, options, strict, host
        self.stats = options.stats
        self.literal_sizes = not options.flags.shape_uniforms
        self.fuses = True
        self.appends = False  # whether a result may grow in the memory of an input
        self.replans = False  # whether a plan may serve sizes far from those that it was made for
        self.replanner: Replanner[Any] = Replanner()
        self.announced: set[Node] = set()  # the nodes that the user was told run on the host
        self.unannounced: dict[Node, str] = {}  # those that this run found, with the reasons
        self.overflowed: list[str] = []  # the nodes that the user has yet to be told of
        self._precision = Precision(options.half)
        self._informed: WeakSet[Step] = WeakSet()  # planned since the last overflow
        self._folder = ConstantFolder()
        self._folded: dict[Hashable, tuple[dict[str, Any], Mapping[str, Any]]] = {}
        self._shaped = self._folded.copy()  # those that depend on sizes

    def load(
        self, scope: Scope, outputs: Sequence[Tensor], updates: Updates
    ) -> tuple[Plan, Loaded]:
        assert self.engine is not None
        target, cache = self.engine.target, self.options.cache
        plan = make_plan(
            scope, outputs, target, self._folder, self._precision, self.fuses, cache, updates
        )
        self.stats.plans_built += 1
        self._informed.update(plan.steps)
        return plan, Loaded(self.engine, plan)

    def trim(self) -> None:
        """Comes after a plan is dropped to make room for another."""
        assert self.engine is not None
        self.engine.trim()
        self._shaped.clear()

    def settings(self) -> str | None:
        """All that a plan depends on beside its graph. None once an overflow has changed that."""
        precision = self._precision
        learnt = precision.large_results or precision.large_factors or precision.gave_up
        if learnt or not self.engine:
            return None
        choices = precision.half, self.literal_sizes, self.fuses, self.appends, self.strict
        return f"{type(self.engine.target)} {vars(self.engine.target)} {choices} {self.replans}"

    def widen(self, overflow: Overflow) -> None:
        """Later plans keep these values in 32 bits. An older plan may find them once more."""
        precision = self._precision
        if overflow.results - precision.large_results or overflow.factors - precision.large_factors:
            precision.large_results |= overflow.results
            precision.large_factors |= overflow.factors
        elif overflow.steps[0] not in self._informed:
            return
        elif precision.gave_up:
            raise overflow
        else:  # the value belongs to no node, so there is nothing narrower to remember
            precision.gave_up = True
        self.overflowed += overflow.nodes
        self._informed.clear()

    def warn_of_overflow(self) -> None:
        nodes, self.overflowed = list(dict.fromkeys(self.overflowed)), []
        more = f" and {len(nodes) - _MOST_NAMED} more" * (len(nodes) > _MOST_NAMED)
        warnings.warn(
            f"values in {', '.join(nodes[:_MOST_NAMED])}{more} are too large for f16, so the run "
            "was repeated, and they stay in f32 from now on",
            stacklevel=5,
        )

    def fold(self, node: Node, inputs: Mapping[str, Any], constant: bool) -> dict[str, Any]:
        """Runs a node on constants or on sizes, once, so that every plan gets the same arrays."""
        key = (
            node,
            *(array_key(x) if isinstance(x, np.ndarray) else id(x) for x in inputs.values()),
        )
        known = self._folded if constant else self._shaped
        if (found := known.get(key)) is None:
            found = known[key] = self.host.run(node, inputs), inputs
        return found[0]
