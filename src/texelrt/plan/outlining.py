"""Moves parts of an expression into tensors of their own, where one kernel cannot do it all."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations

from texelrt import limits
from texelrt.errors import UnsupportedError
from texelrt.kernels.kernel import Capabilities, axes_in_memory
from texelrt.plan.shares import sharing
from texelrt.primitives import expr as ex
from texelrt.primitives import types
from texelrt.primitives.compose import resized
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Contraction, Map, Primitive, Tensor, contraction, tensor
from texelrt.primitives.walk import Rewriter, children, loads, nodes, reads, substitute
from texelrt.sizes.index import Index, Var, unflatten
from texelrt.sizes.size import Dim, ceil_div, hint, product

# The most terms that one reduction takes. Mesa's software drivers silently end an invocation's
# loops after 65535 passes in all; on a GPU, one long sum would leave most of the device idle.
LONGEST_EMULATED = 2**14
_LONGEST = 2**17
_CHUNK = 4096
_SHARE = 1024  # of a sum that workgroups share
_FOLD_KERNELS = 16  # among which a software driver may share one long fold
_MOST_UNROLLED = 32
_MOST_GROWTH = 16  # of a stored part over all that its kernel reads and writes


def bindings_of(exprs: Iterable[Expr]) -> set[Tensor | None]:
    """What a kernel must bind to read these. None is the word that reports a failed `require`."""
    return {
        expr.data if expr.op == "load" else None
        for expr in nodes(exprs)
        if expr.op in ("load", "require")
    }


def conditions(roots: Sequence[Expr]) -> dict[Expr, Expr]:
    """For each node, when it is computed: elsewhere its loads may be out of range."""
    found = dict.fromkeys(roots, ex.TRUE)
    for expr in reversed(nodes(roots)):
        for at, child in enumerate(children(expr)):
            live = found[expr]
            if expr.op == "masked" and at == 1:
                live = ex.masked(live, expr.args[0], ex.FALSE)
            elif expr.op == "fold" and at == 2:
                live = ex.masked(live, expr.args[0] > Index.of(expr.binds[0]), ex.FALSE)
            found[child] = live if found.get(child, live) is live else found[child] | live
    return found


def swap(source: Primitive, old: Expr, new: Expr) -> Primitive:
    return replace(source, exprs=tuple(map(Rewriter(replace={old: new}.get), source.exprs)))


class Outliner:
    def __init__(self, capabilities: Capabilities) -> None:
        self.capabilities = capabilities
        self.room = capabilities.bindings - 1
        self.longest = LONGEST_EMULATED if capabilities.emulated else _LONGEST
        self.made: set[Tensor] = set()  # never fused back

    def fit(self, owner: Tensor, source: Primitive) -> Primitive:
        """Redefines a computed tensor so that one kernel can compute it."""
        while simpler := self._shortened(owner, source) or self._narrowed(owner, source):
            owner.source = source = simpler
        return source

    def store(self, owner: Tensor, value: Expr, extra: Sequence[Var] = ()) -> Expr:
        """A load that equals `value`, which stands in the definition of `owner`."""
        assert isinstance(owner.source, Primitive)
        source = owner.source
        loops = (v for expr in reversed(nodes(source.exprs)) for v in expr.binds)
        known = dict.fromkeys([*source.variables, *source.loops, *loops, *extra])
        variables = [variable for variable in known if variable in value.free]
        made = tensor(
            [variable.extent for variable in variables],
            types.NUMPY[value.type],
            lambda *at: substitute(value, variables, at),
        )
        return self.adopt(owner, made)[list(map(Index.of, variables))]

    def adopt(self, owner: Tensor, made: Tensor) -> Tensor:
        made.origin = owner.origin
        self.made.add(made)
        return made

    def _narrowed(self, owner: Tensor, source: Primitive) -> Primitive | None:
        if len(bindings_of(source.exprs)) <= self.room:
            return None
        touched = sum(hint(tensor.size) for tensor in (owner, *reads(source.exprs)))
        most, options = min(limits.MAX_ELEMENTS, max(2**24, _MOST_GROWTH * touched)), []
        for part, live in conditions(source.exprs).items():
            whole = ex.masked(live, part, 0)
            size = hint(product(variable.extent for variable in whole.free))
            count = len(bindings_of([part]))
            fits = count > 1 and len(bindings_of([whole])) <= self.room and size <= most
            if fits and _stands_alone(source, part, whole):
                options.append((size > hint(owner.size), -count, len(nodes([part])), part, whole))
        if all(option[0] for option in options):  # each would store more than the result
            if simpler := self._bundled(owner, source) or self._unrolled(owner, source):
                return simpler
        if not options:
            label = owner.origin.label if owner.origin else "a kernel"
            raise UnsupportedError(
                f"{label} reads more tensors at once than the {self.room} that the device binds"
            )
        *_, part, whole = min(options, key=lambda option: option[:3])
        return swap(source, part, self.store(owner, whole))

    def _bundled(self, owner: Tensor, source: Primitive) -> Primitive | None:
        """Two values that a loop needs throughout take one binding, side by side."""
        every = loads(source.exprs)
        readers = Counter(load.data for load in every)
        movable = [
            load
            for load in every
            if readers[load.data] == 1 and load.free <= set(source.variables) and _in_range(load)
        ]
        for a, b in combinations(movable, 2):
            if a.type == b.type:
                side = Var(2)
                pair = self.store(owner, ex.select(ex.less(Index.of(side), 1), a, b), [side])
                first, second = (substitute(pair, [side], [Index.of(at)]) for at in range(2))
                return swap(swap(source, a, first), b, second)
        return None

    def _unrolled(self, owner: Tensor, source: Primitive) -> Primitive | None:
        """Stores each step of a short loop, such as a search, so that its reads can be parted."""
        for loop, live in conditions(source.exprs).items():
            steps = loop.binds[0].extent if loop.op == "fold" else None
            is_short = isinstance(steps, int) and steps <= _MOST_UNROLLED
            if is_short and _stands_alone(source, loop, ex.masked(live, loop, 0)):
                return swap(source, loop, self._fold_in_steps(owner, loop, live))
        return None

    def _fold_in_steps(self, owner: Tensor, loop: Expr, live: Expr) -> Expr:
        count, value, _ = loop.args
        for at in range(loop.binds[0].extent):
            after = ex.masked(count > at, _step(loop, 0, Index.of(at), value), value)
            value = self.store(owner, ex.masked(live, after, 0))
        return value

    def _shortened(self, owner: Tensor, source: Primitive) -> Primitive | None:
        if isinstance(source, Contraction):
            if _length(source.loops) > self.longest:
                return self._product_in_chunks(owner, source, _CHUNK)
            if self._idles(owner):
                return self._product_in_chunks(owner, source, _SHARE)
            shares = None if owner in self.made else sharing(owner, source, self.capabilities)
            return shares and self._product_in_shares(owner, source, *shares)
        for loop in nodes(source.exprs):
            if not loop.binds or (loop.op == "fold" and not self.capabilities.emulated):
                continue
            if _length(loop.binds) > self.longest:
                live = conditions(source.exprs)[loop]
                if _stands_alone(source, loop, ex.masked(live, loop, 0)):
                    shorten = self._fold_in_turns if loop.op == "fold" else self._reduce_in_chunks
                    return swap(source, loop, shorten(owner, loop, live))
        return None

    def _idles(self, owner: Tensor) -> bool:
        """Whether a product has too few results to occupy the cores, and a long sum to share."""
        assert isinstance(owner.source, Contraction)
        depth, cores = _length(owner.source.loops), self.capabilities.parallelism
        if not (isinstance(depth, int) and isinstance(owner.size, int)):
            return False
        is_vector = max(map(hint, owner.shape), default=1) == owner.size
        return depth >= 8 * _SHARE and owner.size <= cores * (2 if is_vector else 128)

    def _reduce_in_chunks(self, owner: Tensor, loop: Expr, live: Expr) -> Expr:
        chunk, step = Var(ceil_div(_length(loop.binds), _CHUNK)), Var(_CHUNK)
        nothing = ex.identity(loop.data, loop.type)
        position = Index.of(chunk) * _CHUNK + Index.of(step)
        term = ex.masked(live, _term(loop.args[0], loop.binds, position, nothing), nothing)
        parts = self.store(owner, ex.reduce_over(loop.data, [step], term), [chunk])
        return ex.reduce_over(loop.data, [chunk], parts)

    def _product_in_chunks(self, owner: Tensor, source: Contraction, length: int) -> Map:
        chunks = ceil_div(_length(source.loops), length)

        def factors(at: tuple[Index, ...], summed: tuple[Index, ...]) -> tuple[Expr, Expr]:
            a, b = (
                _term(substitute(x, source.variables, at[1:]), source.loops, position, 0)
                for x in source.exprs
                for position in [at[0] * length + summed[0]]
            )
            return a, b

        parts = self._partial_sums(owner, source, chunks, [length], factors)
        at = list(map(Index.of, source.variables))
        return Map(source.variables, (ex.reduce("add", [chunks], lambda i: parts[[i, *at]]),))

    def _product_in_shares(self, owner: Tensor, source: Contraction, count: int, axis: int) -> Map:
        """Cuts one loop evenly, which leaves a window's indices as simple as they were."""
        share = source.loops[axis].extent // count

        def factors(at: tuple[Index, ...], summed: tuple[Index, ...]) -> tuple[Expr, Expr]:
            place = *at[1:], *summed[:axis], at[0] * share + summed[axis], *summed[axis + 1 :]
            a, b = (substitute(x, (*source.variables, *source.loops), place) for x in source.exprs)
            return a, b

        extents = resized([loop.extent for loop in source.loops], axis, share)
        parts = self._partial_sums(owner, source, count, extents, factors)
        first, *others = (parts[[i, *map(Index.of, source.variables)]] for i in range(count))
        return Map(source.variables, (sum(others, first),))

    def _partial_sums(
        self,
        owner: Tensor,
        source: Contraction,
        count: Dim,
        extents: Sequence[Dim],
        factors: Callable[[tuple[Index, ...], tuple[Index, ...]], tuple[Expr, Expr]],
    ) -> Tensor:
        order = (0, *(axis + 1 for axis in axes_in_memory(owner)))
        parts = contraction((count, *owner.shape), owner.dtype, extents, factors, order)
        assert isinstance(parts.source, Contraction)
        parts.source.halves = source.halves
        return self.adopt(owner, parts)

    def _fold_in_turns(self, owner: Tensor, loop: Expr, live: Expr) -> Expr:
        (count, value, _), (variable,) = loop.args, loop.binds
        most = self.longest * _FOLD_KERNELS
        if variable.extent > most:
            message = f"a loop is longer than the {most:,} steps that a software driver can take"
            count = self.store(owner, ex.masked(live, ex.require(count <= most, count, message), 0))
        start = 0
        while start < most and start < variable.extent:
            step = partial(_step, loop, start)
            turn = ex.fold(self.longest, value, step, ex.apply("max", count - start, 0))
            value = self.store(owner, ex.masked(live, turn, 0))
            start += self.longest
        return value


def _step(fold: Expr, start: int, i: Index, carry: Expr) -> Expr:
    """What a fold makes of `carry` at step `start + i`."""
    (variable,) = fold.binds
    before = {ex.given("carry", fold.type, variable): carry}
    return Rewriter({variable: i + start}, before.get)(fold.args[2])


def _length(variables: Sequence[Var]) -> Dim:
    return product(variable.extent for variable in variables)


def _term(body: Expr, variables: Sequence[Var], position: Index, beyond: ex.Operand) -> Expr:
    value = substitute(body, variables, unflatten(position, [v.extent for v in variables]))
    return ex.masked(ex.less(position, _length(variables)), value, beyond)


def _in_range(load: Expr) -> bool:
    """Whatever the conditions around it, and with no index from data."""
    places = zip(load.indices, load.data.shape, strict=True)
    return len(nodes([load])) == 1 and all(ex.inside(*place) is ex.TRUE for place in places)


def _stands_alone(source: Primitive, part: Expr, whole: Expr) -> bool:
    """Whether it needs no value that a loop carries, and no variable that its place lacks."""
    carried = any(expr.op == "given" and expr.free & whole.free for expr in nodes([whole]))
    return not carried and whole.free <= part.free.union(source.variables, source.loops)
