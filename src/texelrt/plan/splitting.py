"""Takes a product with one vector apart where it is only read in slices, as packed projections are.

Each part can then be computed by the kernel that reads it, with its rotation or its gate.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from texelrt.kernels.kernel import Capabilities
from texelrt.plan.rotations import restate_rotations
from texelrt.plan.vectors import is_small_product
from texelrt.primitives.tensor import Contraction, Map, Primitive, Tensor
from texelrt.primitives.walk import Rewriter, ancestors, loads, reads
from texelrt.sizes.index import Index, Var
from texelrt.sizes.size import hint, same

_REACH = 4  # how many maps, such as a bias, may stand between the product and its slices
_MOST_PARTS = 4


def split_products(roots: Collection[Tensor], capabilities: Capabilities) -> None:
    """Redefines each slice as a product of its own, and each rotation so that it can join one."""
    tensors = ancestors(roots)
    products = [x for x in tensors if isinstance(x.source, Contraction) and _has_one_row(x)]
    if not products:
        return
    restate_rotations(tensors)
    readers: dict[Tensor, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        for source in reads(tensor.source.exprs) if isinstance(tensor.source, Primitive) else ():
            readers[source].append(tensor)
    for tensor in roots:
        readers[tensor] = []  # it is needed whole
    for product in products:
        chain = _chain(product, readers)
        starts = _starts(chain[-1], readers[chain[-1]])
        parts = {view: _parts(chain, start, view) for view, start in starts.items()}
        if all(is_small_product(first, capabilities) for first, *_ in parts.values()):
            for view, (*_, last) in parts.items():
                view.source, view.origin = last.source, last.origin
                view.need = max(view.need, last.need)


def _has_one_row(tensor: Tensor) -> bool:
    if not tensor.rank or not all(same(dim, 1) for dim in tensor.shape[:-1]):
        return False
    return isinstance(tensor.shape[-1], int)


def _chain(product: Tensor, readers: Mapping[Tensor, list[Tensor]]) -> list[Tensor]:
    """The product, and what follows it element for element."""
    chain = [product]
    while len(chain) <= _REACH and len(readers[chain[-1]]) == 1:
        (reader,) = readers[chain[-1]]
        if _start_in(chain[-1], reader) != 0 or not same(reader.size, product.size):
            break
        chain.append(reader)
    return chain


def _starts(whole: Tensor, readers: list[Tensor]) -> dict[Tensor, int]:
    """Where each reader starts, if they are all slices and together no wider than it is."""
    starts = {x: start for x in readers if (start := _start_in(whole, x)) is not None}
    if not (2 <= len(starts) == len(readers) <= _MOST_PARTS and all(map(_is_view, readers))):
        return {}
    return starts if sum(hint(x.size) for x in readers) <= hint(whole.size) else {}


def _is_view(tensor: Tensor) -> bool:
    return isinstance(tensor.source, Map) and tensor.source.value.op == "load"


def _start_in(whole: Tensor, reader: Tensor) -> int | None:
    """Of a map of one row that reads a run of `whole`, an element for each of its own."""
    source = reader.source
    if type(source) is not Map or source.softmax_of or source.rounds or source.decodes:
        return None
    found = [load for load in loads(source.exprs) if load.data is whole]
    if len(found) != 1 or not _has_one_row(reader):
        return None
    start = found[0].indices[-1] - Index.of(source.variables[-1])
    if start.terms or not isinstance(start.constant, int):
        return None
    # A masked load may reach past an end, as padding does.
    return start.constant if 0 <= start.constant <= whole.size - reader.size else None


def _parts(chain: list[Tensor], start: int, view: Tensor) -> list[Tensor]:
    """Each tensor of the chain, with only the view's columns, and in the view's shape."""
    parts: list[Tensor] = []
    for at, whole in enumerate(chain):
        source, variables = whole.source, tuple(map(Var, view.shape))
        assert isinstance(source, Primitive)
        own = list(map(Index.of, variables))
        moved = Rewriter({source.variables[-1]: own[-1] + start})
        exprs = tuple(map(moved, source.exprs))
        if parts:
            earlier = {x: parts[-1][own] for x in loads(exprs) if x.data is chain[at - 1]}
            exprs = tuple(map(Rewriter(replace=earlier.get), exprs))
        part = Tensor(view.shape, whole.dtype, replace(source, variables=variables, exprs=exprs))
        part.serial, part.origin, part.need = whole.serial, whole.origin, whole.need
        parts.append(part)
    return parts
