"""Times calls."""

from collections.abc import Callable
from time import perf_counter


def timed(call: Callable[[], object], runs: int, seconds: float = 0.0) -> list[float]:
    """Calls at least `runs` times, and for at least `seconds`."""
    times: list[float] = []
    end = perf_counter() + seconds
    while len(times) < runs or perf_counter() < end:
        start = perf_counter()
        call()
        times.append(perf_counter() - start)
    return times
