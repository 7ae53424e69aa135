"""Sizes against plain integers: where the guards hold, the two must agree."""

import itertools
import operator
import random

import pytest

from texelrt.sizes.size import Scope, Size, ceil_div, guard_multiple, is_multiple, surely
from texelrt.sizes.table import checker, evaluator

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, ceil_div]
DECISIONS = [min, max, operator.lt, operator.ge, operator.eq, operator.ne, lambda a, b: abs(a)]


def compute(seed, symbols):
    """The same steps for any symbols, be they sizes or integers."""
    rng, values = random.Random(seed), list(symbols)
    for _ in range(7):
        a, b = rng.choice(values), rng.choice([rng.choice(values), rng.randint(-4, 9)])
        function = rng.choice(ARITHMETIC * 4 + DECISIONS)
        try:
            result = function(*rng.sample([a, b], 2))
        except ZeroDivisionError:
            result = 0
        values.append(int(result) if isinstance(result, bool) else result)
    return values


@pytest.mark.parametrize("batch", range(4))
def test_guards_make_results_hold_for_other_values(batch):
    served = 0
    for seed in range(batch * 150, batch * 150 + 150):
        scope, rng = Scope(), random.Random(seed)
        dims = compute(seed, [scope.symbol(rng.randint(1, 12)) for _ in range(2)])
        divisible = guard_multiple(dims[-2], 2) if seed % 4 == 0 else None
        claims = [(surely(dim), is_multiple(dim, 2), is_multiple(dim, 4)) for dim in dims]
        holds, evaluate = checker(scope), evaluator(scope, dims)
        for values in filter(holds, itertools.product(range(0, 14), repeat=2)):
            served += 1
            plain = compute(seed, values)
            assert evaluate(values) == plain, (seed, values)
            assert divisible in (None, plain[-2] % 2 == 0), (seed, values)
            for value, claimed in zip(plain, claims, strict=True):
                facts = (value >= 0, value % 2 == 0, value % 4 == 0)
                assert all(map(operator.le, claimed, facts)), (seed, values)
    assert served > 150 * 50  # guards that refused everything would pass the rest


def test_arithmetic_alone_needs_no_guard():
    scope = Scope()
    n = scope.symbol(6)
    size = (n * 12 + 7) // 4 - n % 3
    assert isinstance(size, Size)
    assert all(checker(scope)([value]) for value in range(1, 50))
