"""The stated limits on a model. Each is checked before anything large is allocated."""

import math
from collections.abc import Sequence

from texelrt.errors import ModelError, TexelError

MAX_RANK = 8  # of a model's tensors
MAX_COMPUTED_RANK = 24  # of the tensors that its nodes compute
MAX_ELEMENTS = 2**31 - 1  # in one tensor: shaders index with 32-bit integers
MAX_NODES = 500_000  # in all of a model's graphs, with its functions inlined
MAX_SUBGRAPH_DEPTH = 16  # If, Loop and Scan inside one another
MAX_FUNCTION_DEPTH = 64  # a model's functions calling one another


def check_shape(
    what: str, shape: Sequence[int], error: type[TexelError] = ModelError, rank: int = MAX_RANK
) -> None:
    """Raises `error` unless a tensor of this shape is within the limits."""
    if len(shape) > rank:
        raise error(f"{what} has rank {len(shape)}; the limit is {rank}")
    if any(size < 0 for size in shape):
        raise error(f"{what} has a negative size in its shape {list(shape)}")
    if math.prod(shape) > MAX_ELEMENTS or any(size > MAX_ELEMENTS for size in shape):
        raise error(f"{what} has shape {list(shape)}; the limit is {MAX_ELEMENTS:,} elements")
