"""The steps that random graphs are made of. Each gives values near 1, well conditioned."""

from fuzz.graphs import Builder
from fuzz.steps import (  # noqa: F401
    control,
    elementwise,
    extremes,
    moving,
    products,
    reductions,
    windows,
)
from fuzz.steps.common import STEPS


def random_case(seed):
    """A model, and a list of feeds for it."""
    builder = Builder(seed)
    builder.grow(STEPS, builder.choice([1, 2, 3, 4, 6, 8, 12]))
    return builder.model()
