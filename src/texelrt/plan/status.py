"""What the status words of a run mean."""

from __future__ import annotations

from collections.abc import Sequence

from texelrt.errors import InputError, TexelError
from texelrt.plan.plan import Step
from texelrt.primitives.tensor import Primitive, Tensor
from texelrt.primitives.walk import nodes


class Overflow(TexelError):
    """A finite value was too large for a half, so the run's results are void."""


def failure(steps: Sequence[Step], codes: Sequence[int]) -> InputError:
    """The error for the first `require` that failed, given each step's status word."""
    step, code = next(pair for pair in zip(steps, codes, strict=True) if pair[1])
    checking = [t.origin.label for t in step.kernel.fused if t.origin and _checks(t)]
    return InputError(f"{step.program.errors[code - 1]}, in {' or '.join(checking or step.nodes)}")


def _checks(tensor: Tensor) -> bool:
    source = tensor.source
    return isinstance(source, Primitive) and any(e.op == "require" for e in nodes(source.exprs))
