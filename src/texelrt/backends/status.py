"""Where the status words of a plan's checked steps lie in a buffer."""

from __future__ import annotations

import numpy as np

from texelrt.plan.flat import FlatPlan, Reported

_BINDING_BYTES = 16


class StatusWords:
    """They are as close as the device's bindings may be, since a run clears and reads them all.

    Each run clears them first, so that nothing depends on how the last one ended.
    """

    def __init__(self, plan: FlatPlan, alignment: int) -> None:
        checked = [at for at, step in enumerate(plan.steps) if step.errors]
        self._stride = max(_BINDING_BYTES, alignment)
        self._offsets = {at: self._stride * word for word, at in enumerate(checked)}
        self.clear = bytes(self._stride * len(checked))  # the buffer's bytes if all went well

    def place(self, step: int) -> tuple[int, int]:
        """The offset and the size of the binding for the step at this position."""
        return self._offsets[step], _BINDING_BYTES

    def check(self, words: memoryview) -> None:
        if (found := words.tobytes()) != self.clear:
            codes = np.frombuffer(found, np.uint32)[:: self._stride // 4]
            raise Reported(dict(zip(self._offsets, codes.tolist(), strict=True)))
