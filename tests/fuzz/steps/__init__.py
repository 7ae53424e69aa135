"""The steps that random graphs are made of. Each keeps values near 1 and well conditioned."""

from fuzz.graphs import Builder
from fuzz.steps import control, elementwise, moving, products, reductions, windows  # noqa: F401
from fuzz.steps.common import STEPS


def random_case(seed):
    """A model, and a list of feeds for it."""
    builder = Builder(seed)
    builder.grow(STEPS, builder.choice([1, 2, 3, 4, 6, 8, 12]))
    return builder.model()
