"""Simplified indices against the same arithmetic on plain integers."""

import random

import numpy as np
import pytest

from texelrt.sizes.index import Index, Var, flatten, unflatten
from texelrt.sizes.size import Scope, product
from texelrt.sizes.table import checker, evaluator


def evaluate(index, number, grid):
    total = number(index.constant)
    for atom, factor in index.terms.items():
        if isinstance(atom, Var):
            value = grid[atom]
        else:
            top = evaluate(atom.top, number, grid)
            assert np.min(top) >= 0  # shaders divide as unsigned
            value = divmod(top, number(atom.bottom))[atom.remainder]
        assert np.min(value) >= 0 and np.max(value) < number(atom.extent)
        total = total + value * number(factor)
    return total


def compute(seed, indices, symbols):
    rng, values = random.Random(seed), list(indices)
    n, m = symbols
    for _ in range(6):
        x, y = values[-rng.randint(1, 3)], rng.choice(values)
        size = rng.choice([1, 2, 2, 3, 4, 4, 6, 8, 12, n, m, 2 * n, n * m, n + 1])
        steps = [x * size + y, x // size, x % size, x + size, x - y, size - x]
        values.append(rng.choice([*steps, x // size * size + x % size, x // size + y % size]))
    return values[-1]


@pytest.mark.parametrize("batch", range(4))
def test_simplification_keeps_values_and_bounds(batch):
    for seed in range(batch * 100, batch * 100 + 100):
        scope, rng = Scope(), random.Random(seed)
        example = [rng.randint(1, 6) for _ in range(2)]
        n, m = (scope.symbol(value) if seed % 2 else value for value in example)
        variables = [Var(rng.choice([2, 3, 4, 8, n, m, 4 * n])) for _ in range(3)]
        index = compute(seed, map(Index.of, variables), (n, m))
        forms = [index, index.merged(), index.without_remainders(), index.replace(Index.of)]
        bounds = [(form.low, form.high) for form in forms]
        others = [[rng.randint(1, 7), rng.randint(1, 7)] for _ in range(3 * (seed % 2))]
        for values in filter(checker(scope), [example, *others]):

            def number(dim, values=values, scope=scope):
                return dim if isinstance(dim, int) else evaluator(scope, [dim])(values)[0]

            axes = np.indices([number(variable.extent) for variable in variables])
            want = compute(seed, axes, values)
            for form, (low, high) in zip(forms, bounds, strict=True):
                got = evaluate(form, number, dict(zip(variables, axes, strict=True)))
                assert (got == want).all(), seed
                assert number(low) <= want.min() and want.max() <= number(high), seed


@pytest.mark.parametrize("seed", range(20))
def test_a_reshape_and_its_inverse_cancel(seed):
    rng, n = random.Random(seed), Scope().symbol(5)
    factors = rng.choices([1, 2, 3, 4, n], k=5)
    a, b = rng.randint(0, 5), rng.randint(0, 5)
    shape, other = [product(factors[:a]), *factors[a:]], [*factors[:b], product(factors[b:])]
    at = [Index.of(Var(dim)) for dim in shape]
    assert flatten(unflatten(flatten(at, shape), other), other) == flatten(at, shape)
