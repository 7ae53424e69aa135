"""Decides when workgroups share the sums of a large product on matrix units.

With few results, only small tiles occupy every core, and those wait for the cache. Large tiles that
each take a share of the depth read half as much, which pays for adding the shares up.
"""

from __future__ import annotations

from texelrt.kernels.kernel import Capabilities
from texelrt.primitives.tensor import Contraction, Map, Tensor
from texelrt.primitives.walk import reads
from texelrt.sizes.size import hint, product, roughly

_LARGE_TILE = 128 * 256
_LEAST_DEPTH = 2048  # of a share
_FEWEST, _MOST = 4, 8  # shares
_LEAST_WORK = 2**25  # multiply-adds for each core, beside which one more dispatch is little
_STEP = 128  # a share of the innermost loop is whole steps of a tile


def sharing(owner: Tensor, source: Contraction, device: Capabilities) -> tuple[int, int] | None:
    """How many shares, and of which loop."""
    depth = product(loop.extent for loop in source.loops)
    if not source.halves or not isinstance(depth, int) or depth < _FEWEST * _LEAST_DEPTH:
        return None
    if any(isinstance(x.source, Map) and x.source.decodes for x in reads(source.exprs)):
        return None  # decoding takes the time there
    cores, size = device.parallelism, roughly(owner.size)
    if size * _FEWEST > cores * _LARGE_TILE or size * depth < cores * _LEAST_WORK:
        return None
    most = min(_MOST, cores * _LARGE_TILE // hint(owner.size), depth // _LEAST_DEPTH)
    options = (
        (count, axis)
        for axis, loop in enumerate(source.loops)
        for count in range(_FEWEST, most + 1)
        if loop.extent % (count * (_STEP if loop is source.loops[-1] else 1)) == 0
    )
    return max(options, default=None)
