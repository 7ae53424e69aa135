"""What the planner hands to a schedule, and what it gets back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from texelrt.primitives import expr as ex
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Attention, Contraction, Primitive, Tensor
from texelrt.primitives.walk import Description, Rewriter, reads
from texelrt.shader.ir import Shader
from texelrt.sizes.index import Index, Var, flatten
from texelrt.sizes.size import Dim, product, same

# How a kernel's value reads the result of its core.
RESULT = ex.given("result", "f32")


@dataclass(eq=False)
class Kernel:
    """`out[position] = value` for every value of `variables`."""

    out: Tensor
    variables: tuple[Var, ...]  # none of extent 1; outermost first, once layouts are chosen
    position: tuple[Index, ...]
    value: Expr
    # A product or attention, over the same variables, that `value` is the epilogue of.
    core: Primitive | None = None
    # The variables that share the reductions in `value`, as a row's elements share its mean.
    columns: tuple[Var, ...] = ()
    # All that it computes, in order, with whether each is more than a view.
    fused: dict[Tensor, bool] = field(default_factory=dict)
    watched: bool = False  # whether it reports a finite result that its halves cannot hold
    gated: bool = False  # whether each result takes two of the core's sums; see `gates.py`
    # The parts of `out`, if it only stands in for their kernels. See `plan.concats`.
    joined: tuple[Tensor, ...] = ()
    # Others that run in its dispatch. None reads what another writes.
    siblings: tuple[Kernel, ...] = ()

    @property
    def parts(self) -> tuple[Kernel, ...]:
        return self, *self.siblings

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return (*(self.core.exprs if self.core else ()), self.value)

    @property
    def reads(self) -> list[Tensor]:
        return reads(self.exprs)

    @property
    def size(self) -> Dim:
        """How many elements it writes. An update in place writes only a part of `out`."""
        return product(variable.extent for variable in self.variables)

    def redirected(self, tensors: Container[Tensor], new: Callable[[Expr], Expr]) -> Kernel:
        """The same kernel, with a `new` load in place of each one of these tensors."""
        if not any(tensor in tensors for tensor in self.reads):
            return self
        rewrite = Rewriter(
            replace=lambda x: new(x) if x.op == "load" and x.data in tensors else None
        )
        core = self.core and replace(self.core, exprs=tuple(map(rewrite, self.core.exprs)))
        return replace(self, value=rewrite(self.value), core=core)

    def describe(self) -> Description:
        """Kernels whose descriptions have equal lines can share a shader."""
        text = Description()
        for part in self.parts:
            part._add_to(text)
        return text

    def _add_to(self, text: Description) -> None:
        names = [list(map(text.name, part)) for part in (self.variables, self.columns, self.exprs)]
        names.append([text.name(self.out), *map(text.index, self.position)])
        if self.core:
            names += [list(map(text.name, part)) for part in (self.core.variables, self.core.loops)]
            zeroes = isinstance(self.core, Attention) and self.core.zero_if_all_masked
            names.append([type(self.core).__name__, str(self.core.halves), str(zeroes)])
        text.lines.append(f"{names} {self.watched}")


@dataclass(eq=False)
class Dispatch:
    """One dispatch."""

    shader: Shader
    # A tensor for each of the shader's bindings. None is the word that reports a failed `require`.
    tensors: Sequence[Tensor | None]
    uniforms: Sequence[Dim]
    grid: tuple[Dim, Dim]
    errors: Sequence[str] = ()  # the message for each value of that word, from 1


class Quads(NamedTuple):
    """For each use of a matrix, which pair comes where among the components. See `quads.py`."""

    a: tuple[int, ...]
    b: tuple[int, ...]
    sum: tuple[int, ...]


@dataclass(frozen=True)
class Capabilities:
    """What schedules may use. The defaults are the least that Vulkan promises."""

    invocations: int = 128  # in a workgroup
    shared_bytes: int = 16384
    bindings: int = 4  # tensors that one shader can read and write
    binding_bytes: int = 2**27
    binding_elements: int = 2**31  # a texture limits these, however narrow they are
    subgroup: int = 0  # the size of subgroups that are sure to be full and can shuffle; else 0
    subgroups_vary: bool = False  # whether the device may choose larger ones than that
    matrix: tuple[int, int, int] | None = None  # M, N and K of an f16 product with f32 sums
    half_sums: bool = False  # whether it may also have sums in f16
    exact_sums: bool = True  # whether its sums of whole numbers are right up to 2**24
    quads: Quads | None = None  # if we know which invocation holds which values of a matrix
    pairs_lines: bool = True  # whether constants may then be stored as `Paired`
    half_storage: bool = True
    rounds_halves: bool = False  # whether a float too large for a half is sure to become infinite
    # About how many workgroups keep the device busy.
    parallelism: int = 16
    counts_cores: bool = True  # whether that is the number of its cores, and no guess
    strength: int = 2  # how many cores of a slow GPU it is sure to match; see `plan.work`
    # What an invocation may take before it spills, or leaves a core too few to run.
    registers: int = 64
    shared_per_invocation: int = 256
    unrolls: bool = False  # whether short loops should be unrolled
    moves_cheaply: bool = False  # whether its caches and shared memory keep up with small tiles
    slow_casts: bool = False  # whether making a float of an integer costs more than a sum
    emulated: bool = False  # whether a CPU runs the shaders
    # A product of fewer multiplications gets a shader that is quick to compile, and no tiles.
    direct_work: int = 0

    def rounds(self, workgroups: Any) -> Any:
        """How many of these the busiest core gets. Tiles must not be fitted to a guess."""
        share = workgroups / self.parallelism
        return np.ceil(share) if self.counts_cores else np.maximum(1, share + 0.75)

    def shared_for(self, invocations: int) -> int:
        return min(self.shared_bytes, self.shared_per_invocation * invocations)

    def without(self, features: Collection[str]) -> Capabilities:
        """What is left when the `disable` flag names these features."""
        matrix = not {"cooperative_matrix", "subgroups", "f16"}.intersection(features)
        return replace(
            self,
            subgroup=0 if "subgroups" in features else self.subgroup,
            matrix=self.matrix if matrix else None,
            quads=self.quads if matrix else None,
            half_storage=self.half_storage and "f16" not in features,
        )


@dataclass(frozen=True)
class Probe:
    """Compiles shaders, and gives the keys of those that spill registers or crowd a core."""

    spilling: Callable[[Sequence[Shader]], set[str]] = field(repr=False)


class Target(Protocol):
    """A back end as the planner sees it."""

    capabilities: Capabilities
    # Whether invocations can share work and write a status word, as those of a fragment cannot.
    cooperates: bool

    def has_schedule(self, tensor: Tensor, source: Contraction | Attention) -> bool:
        """Whether `source` can be a kernel's core. If not, the planner spells it out in maps."""

    def store_given(self, tensor: Tensor, half: bool) -> None:
        """Sets the `order` and `storage` of an input or a constant, which may be `half`."""

    def store_result(self, kernel: Kernel, half: bool) -> None:
        """Sets the `storage` of a kernel's result, which may be `half`."""

    def schedule(self, kernel: Kernel, words: str) -> list[Dispatch]: ...


def moving(variables: Sequence[Var]) -> tuple[Var, ...]:
    return tuple(variable for variable in variables if not same(variable.extent, 1))


def axes_in_memory(tensor: Tensor) -> tuple[int, ...]:
    return tuple(range(tensor.rank)) if tensor.order is None else tensor.order


def address(tensor: Tensor, indices: Sequence[Index]) -> Index:
    """How many elements come before this one in memory."""
    order = axes_in_memory(tensor)
    return flatten([indices[axis] for axis in order], [tensor.shape[axis] for axis in order])


def is_contiguous(load: Expr, variable: Var) -> bool:
    """Whether a step of `variable` moves the load to the next element in memory."""
    place = address(load.data, load.indices).without_remainders()
    return same(place.terms.get(variable, 0), 1)
