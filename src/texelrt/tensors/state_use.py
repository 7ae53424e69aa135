"""The states that one trace of a jitted function reads and writes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from texelrt.errors import InputError
from texelrt.graph.model import Port
from texelrt.plan.updates import writes_in_place
from texelrt.runtime.context import Context
from texelrt.tensors.held import Placement
from texelrt.tensors.stateful import Stateful, Writing
from texelrt.tensors.trace import Trace


class StateUse:
    """Each state is an input of the graph, and each that is written is one of its last outputs."""

    def __init__(self, trace: Trace, arguments: Sequence[Stateful]) -> None:
        trace.finish_writes()
        used = sorted(trace.states.values(), key=lambda use: use[1] == use[2])
        self.ports = [Port(first, "", state.dtype, state.shape) for state, first, _ in used]
        written = [Port(last) for _, first, last in used if first != last]
        trace.graph.outputs += written
        self._names, self._written = [port.name for port in self.ports], len(written)
        self._in_place = trace.in_place
        # Those that the function closes over come after a call's own.
        self._closed = [state for state, _, _ in used if not state._trace]
        order = {id(state): at for at, state in enumerate([*arguments, *self._closed])}
        self._positions = [order[id(state)] for state, _, _ in used]

    def run(
        self,
        arguments: list[Stateful],
        place: Placement,
        context: Context,
        values: dict[str, Any],
        run: Callable[[], list[Any]],
    ) -> list[Any]:
        """Adds the states to `values` for `run`, and takes over what it makes of them."""
        engine, states = context.engine, self._closed
        if arguments:
            states = list(map((arguments + states).__getitem__, self._positions))
            if len(set(map(id, states))) < len(states):
                raise InputError("a jitted function cannot get one state in two ways")
        before = [
            state._data
            if state._place is place and state._writing.ended
            else state._moved(place, engine)
            for state in states
        ]
        values.update(zip(self._names, before, strict=True))
        written, submits = states[: self._written], context.stats.submits
        writing = Writing(ended=True)
        for state in written:
            state._writing = writing
        try:
            writing.ended = not (self._in_place and engine and writes_in_place(engine.target))
            results = run()
        except BaseException:
            writing.ended |= submits == context.stats.submits
            raise
        writing.ended = False
        after = results[len(results) - len(written) :]
        for state, old, new in zip(written, before, after, strict=False):
            if new is not old:  # a result on the host may be a caller's array
                state._data = state._owned(
                    new.copy() if isinstance(new, np.ndarray) else new, engine
                )
        writing.ended = True
        return results
