"""Gives products with the same vectors one dispatch, as a decoder's queries, keys and values."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property

from texelrt.kernels.compute import ComputeTarget
from texelrt.kernels.kernel import Capabilities, Kernel
from texelrt.plan import work
from texelrt.plan.outlining import bindings_of
from texelrt.primitives.tensor import Contraction, Fed, Known, Tensor
from texelrt.sizes.size import hint

_REACH = 8  # how many kernels one may be moved past
_MOST_PARTS = 3


class _Candidate:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.bound = kernel, bindings_of(kernel.exprs)
        self.read = {_memory(x) for x in self.bound if x and not isinstance(x.source, Known)}
        self.written = _memory(kernel.out)
        # An overflow must be traced to one result, so a watched kernel stays alone.
        self.multiplies = not (kernel.core or kernel.watched) and any(
            isinstance(tensor.source, Contraction) for tensor in kernel.fused
        )

    @cached_property
    def recipe(self) -> tuple[str, ...]:
        return tuple(self.kernel.describe().lines)

    def depends_on(self, other: _Candidate) -> bool:
        """Whether their order matters."""
        return other.written in self.read or self.written in (*other.read, other.written)


def _memory(tensor: Tensor) -> Hashable:
    """An input that is written in place is several tensors."""
    return tensor.source.name if isinstance(tensor.source, Fed) else tensor


def with_siblings_joined(kernels: Sequence[Kernel], target: ComputeTarget) -> list[Kernel]:
    waiting, done = [_Candidate(kernel) for kernel in reversed(kernels)], []
    verdicts: dict[tuple[str, ...], bool] = {}  # layers repeat

    def can_share(each: _Candidate) -> bool:
        if each.recipe not in verdicts:
            verdicts[each.recipe] = target.can_share_a_dispatch(each.kernel)
        return verdicts[each.recipe]

    while waiting:
        first = waiting.pop()
        group, passed = [first], [first]
        for other in waiting[: -_REACH - 1 : -1] if first.multiplies else ():
            is_free = other.multiplies and not any(map(other.depends_on, passed))
            fits = (
                is_free and first.read & other.read and _fit([*group, other], target.capabilities)
            )
            if fits and can_share(first) and can_share(other):
                group.append(other)
                waiting.remove(other)
            passed.append(other)
        done.append(_joined([each.kernel for each in group]))
    return done


def _fit(group: list[_Candidate], capabilities: Capabilities) -> bool:
    kernels = [each.kernel for each in group]
    bindings = len(set().union(*(each.bound for each in group))) + len(group)
    return (
        len(group) <= _MOST_PARTS
        and bindings <= capabilities.bindings
        and hint(sum(map(work.work, kernels))) <= work.dispatch_budget(capabilities)
    )


def _joined(kernels: list[Kernel]) -> Kernel:
    first, *others = kernels
    fused = {tensor: works for kernel in kernels for tensor, works in kernel.fused.items()}
    return replace(first, siblings=tuple(others), fused=fused) if others else first
