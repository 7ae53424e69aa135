"""Locking that holds up when a signal handler raises, or calls us, between any two lines."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

Result = TypeVar("Result")

# Held to list or open devices. Loaders and drivers crash if two threads start them at once.
drivers = threading.RLock()


def holding(lock: AbstractContextManager[Any], work: Callable[..., Result], *args: Any) -> Result:
    """Calls `work` with the lock held.

    The end of a longer `with` block is a line of its own, outside the block's protection. What a
    debugger or another trace function raises there leaves the lock held for good.
    """
    with lock: return work(*args)  # fmt: skip  # noqa: E701
