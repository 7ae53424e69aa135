"""Fuses a graph, and cuts it and fuses again until every kernel suits the device."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from texelrt.errors import UnsupportedError
from texelrt.kernels.kernel import Kernel, Target
from texelrt.plan import work
from texelrt.plan.folding import ConstantFolder
from texelrt.plan.fusion import Fuser
from texelrt.plan.outlining import Outliner
from texelrt.plan.pieces import Cuts, Cutter, binding_capacity
from texelrt.plan.updates import Updates
from texelrt.primitives.compose import show
from texelrt.primitives.tensor import Contraction, Tensor
from texelrt.sizes.size import hint

_ROUNDS = 8
_MOST_DISPATCHES = 64  # for one kernel's work


def fuse_to_fit(
    outputs: Sequence[Tensor], target: Target, folder: ConstantFolder, merge: bool, updates: Updates
) -> tuple[list[Kernel], list[Tensor], Cuts]:
    """Also gives the outputs, with those that were cut replaced by their pieces."""
    outliner, outputs = Outliner(target.capabilities), [*outputs, *updates.roots]
    cutter = Cutter(outliner, partial(binding_capacity, target.capabilities))
    budget = work.dispatch_budget(target.capabilities)
    for attempt in range(_ROUNDS):
        kernels = Fuser(outputs, target, folder, outliner, merge, updates).run()
        stored = dict.fromkeys(t for kernel in kernels for t in (kernel.out, *kernel.reads))
        wanted = {tensor: n for tensor in stored if (n := cutter.parts_to_hold(tensor)) > 1}
        if not wanted and attempt < _ROUNDS // 2:
            wanted = {
                _main_tensor(kernel): min(-(-hint(cost) // budget), _MOST_DISPATCHES)
                for kernel in kernels
                if (cost := work.work(kernel)) > budget and hint(kernel.out.size) > 1
            }
        if not wanted:
            return kernels, outputs[: len(outputs) - len(updates.roots)], cutter.cuts
        outputs = cutter.cut(outputs, wanted)
    raise UnsupportedError(
        f"a tensor of shape {show(next(iter(wanted)).shape)} cannot be cut to fit the "
        f"{target.capabilities.binding_bytes:,} bytes that the device binds at once"
    )


def _main_tensor(kernel: Kernel) -> Tensor:
    """The tensor whose work a kernel mostly does."""
    products = [t for t in kernel.fused if kernel.core and isinstance(t.source, Contraction)]
    return products[0] if products else kernel.out
