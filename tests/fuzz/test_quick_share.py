"""A few seeds of each kind. Each target takes other ones, so that together they cover more."""

import pytest

from fuzz import mutations, trials


@pytest.mark.parametrize("seed", range(32))
def test_random_graphs_on_simulated_devices(seed):
    trials.trial(seed, "simulated")


@pytest.mark.parametrize("target", trials.CONFIGS)
@pytest.mark.parametrize("share", range(2))
def test_random_graphs_on_each_back_end(target, share):
    trials.trial(100 + 2 * trials.TARGETS.index(target) + share, target)


@pytest.mark.parametrize("start", range(0, 100, 25))
def test_mutated_models(start):
    for seed in range(start, start + 25):
        mutations.trial(seed)
