"""Makes the results of a run the caller's own."""

from typing import Any

import numpy as np


def owned(result: Any, borrowed: set[int]) -> Any:
    """Copies a result that is, or may share memory with, a constant, an input or another result."""
    if isinstance(result, np.ndarray):
        fresh = result.base is None and result.flags.writeable and id(result) not in borrowed
        borrowed.add(id(result))
        return result if fresh else result.copy()
    return [owned(item, borrowed) for item in result] if isinstance(result, list) else result
