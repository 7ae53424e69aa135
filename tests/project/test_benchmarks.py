"""The benchmark's harness must lose only what fails, and must never reward a wrong answer."""

import os
import time
from functools import partial

import numpy as np
import pytest

from benchmarks.compare import Result, best_settings
from benchmarks.isolation import Failure, measure_each
from benchmarks.report import report
from benchmarks.runners import RUNNERS, variant
from benchmarks.workloads import WORKLOADS, relative_error


def test_a_crash_an_error_or_a_hang_loses_only_its_own_result():
    # Built from library functions, since a fresh process cannot import this module by name.
    answer = partial(iter, [None, 42])
    crash_when_timed = partial(map, eval, ["None", "__import__('os')._exit(7)"])
    tasks = [partial(os._exit, 3), partial(int, "x"), crash_when_timed, answer]
    crash, error, late_crash, result = measure_each(tasks, jobs=2, timeout=60)
    assert "status 3" in crash.reason
    assert "ValueError" in error.reason
    assert "status 7" in late_crash.reason
    assert result == 42
    assert list(measure_each([partial(time.sleep, 60)], 1, 0.2)) == [Failure("timed out")]


def test_the_fastest_right_setting_counts():
    results = [
        Result("ncnn", "w", "f32", {}, ms=ms, error=error)
        for ms, error in [(1.0, 0.5), (3.0, 1e-6), (2.0, 1e-5), (None, np.inf)]
    ]
    assert best_settings(results)["ncnn", "w", "f32"].ms == 2.0
    equally_wrong = [Result("ncnn", "w", "f32", {}, ms=ms, error=0.02) for ms in (5.0, 3.0, 4.0)]
    assert best_settings(equally_wrong)["ncnn", "w", "f32"].ms == 3.0


def test_a_wrong_answer_is_marked_and_earns_no_ratio():
    results = [
        Result("texelrt", "a", "f32", {}, ms=1.0, error=1e-6),
        Result("texelrt", "b", "f32", {}, ms=0.5, error=1e-3),
        Result("ncnn", "a", "f32", {}, ms=4.0, error=1e-6),
        Result("ncnn", "b", "f32", {}, ms=4.0, error=1e-6),
    ]
    text = report(results, [RUNNERS["texelrt"], RUNNERS["ncnn"]])
    assert "0.500!" in text
    assert "4.00 (1 of 2)" in text


@pytest.mark.parametrize("actual", [np.ones((1, 3)), np.array([1, np.nan, 1])])
def test_a_wrong_shape_or_a_nan_fails_any_limit(actual):
    assert relative_error(actual, np.ones(3)) == np.inf


def test_a_variant_keeps_commas_inside_a_value():
    assert variant("v:pack=False,disable=f16,int64,max_texture_size=64").settings == (
        {"pack": False, "disable": "f16,int64", "max_texture_size": 64},
    )


@pytest.mark.models
@pytest.mark.parametrize(
    "name", [w.name for w in {w.network: w for w in WORKLOADS.values()}.values()]
)
def test_a_network_depends_on_its_input_and_survives_f16(name):
    import torch

    from benchmarks import networks

    workload = WORKLOADS[name].small()
    network = networks.make(workload.network)

    def run(seed):
        return network(*(torch.from_numpy(x) for x in workload.feeds(seed=seed).values()))

    exact = run(1).numpy()
    assert 0.3 < exact.std() < 3
    assert relative_error(run(2).numpy(), exact) > 0.1
    network.half().float()
    for module in network.modules():
        module.register_forward_hook(
            lambda _, __, output: output.half().float() if torch.is_tensor(output) else None
        )
    assert 0 < relative_error(run(1).numpy(), exact) < 3e-3
