"""What the status words of a run mean."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from texelrt.errors import InputError, TexelError
from texelrt.kernels.halves import LARGE_FACTOR, LARGE_RESULT
from texelrt.plan.plan import Step
from texelrt.primitives.tensor import NOT_AN_APPEND, Contraction, Primitive, Tensor
from texelrt.primitives.walk import nodes


class Overflow(TexelError):
    """A finite value was too large for a half, so the run's results are void."""

    def __init__(self, results: Sequence[Step], factors: Sequence[Step]) -> None:
        self.steps = [*results, *factors]
        self.nodes = [node for step in self.steps for node in step.nodes]
        super().__init__(f"a value in {', '.join(self.nodes)} is too large for f16")
        self.results = _labels(step.kernel.out for step in results)
        fused = (tensor for step in factors for tensor in step.kernel.fused)
        self.factors = _labels(t for t in fused if isinstance(t.source, Contraction))


class NotAnAppend(TexelError):
    """Rows that were written after a past belong inside it, so the run's results are void."""


def _labels(tensors: Iterable[Tensor]) -> set[str]:
    return {tensor.origin.label for tensor in tensors if tensor.origin}


def failure(steps: Sequence[Step], codes: Sequence[int]) -> TexelError:
    """Given each step's status word. Whichever went wrong first may have caused the rest."""
    said = [(s, s.dispatch.errors[code - 1]) for s, code in zip(steps, codes, strict=True) if code]
    step, message = said[0]
    if any(message == NOT_AN_APPEND for _, message in said):
        return NotAnAppend(NOT_AN_APPEND)
    if message in (LARGE_RESULT, LARGE_FACTOR):
        return Overflow(
            [step for step, message in said if message == LARGE_RESULT],
            [step for step, message in said if message == LARGE_FACTOR],
        )
    checking = [t.origin.label for t in step.kernel.fused if t.origin and _checks(t)]
    return InputError(f"{message}, in {' or '.join(checking or step.nodes)}")


def _checks(tensor: Tensor) -> bool:
    source = tensor.source
    return isinstance(source, Primitive) and any(e.op == "require" for e in nodes(source.exprs))
