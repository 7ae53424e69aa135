"""ONNX's node tests in Chromium. Each is refused at export, or gives the expected values."""

import shutil
import warnings

import numpy as np
import pytest
from support import node_suite
from support.web_tools import BACKENDS

import texelrt
from benchmarks.browser import PageError
from texelrt.web.planning import in_browser

PARTS = 16
LEAST_PASSED = 1645  # which docs/browser.md states

pytestmark = pytest.mark.models


def exported(site, case, feeds):
    """The folder, or None. What a case leaves open gets the size that its input has."""
    dims = {
        f"{port.name}:{axis}": feeds[port.name].shape[axis]
        for port in case.model.graph.input
        for axis, dim in enumerate(port.type.tensor_type.shape.dim)
        if not dim.HasField("dim_value") and port.name in feeds
    }
    try:
        with warnings.catch_warnings(action="ignore"):
            return site.export(case.model, dims)
    except texelrt.UnsupportedError:
        return None


def outcome(site, case, feeds):
    wanted = node_suite.as_arrays(list(case.data_sets[0][1]))
    try:
        results = site.run(feeds).values()
        # JavaScript has no narrow floats or bools. Widening is exact, so it can be undone.
        got = [x.astype(want.dtype) for x, want in zip(results, wanted, strict=True)]
        for x, narrowed in zip(results, got, strict=True):
            if "float16" not in narrowed.dtype.name:  # whose results keep all their digits
                np.testing.assert_array_equal(x, narrowed.astype(in_browser(narrowed.dtype)))
        return node_suite.judged(case, got, wanted).status
    except (AssertionError, PageError) as error:
        return f"WRONG: {' '.join(str(error).split())[:200]}"


@pytest.fixture(scope="module")
def passed():
    return {}


@pytest.mark.parametrize("part", range(PARTS))
def test_each_case_that_exports(site, part, passed):
    listed, found, count = node_suite.listed(strict=True), {}, 0
    for name, case in list(node_suite.cases().items())[part::PARTS]:
        if listed.get(name, "").startswith("refused"):
            continue
        inputs = node_suite.as_arrays(list(case.data_sets[0][0]))
        feeds = dict(zip((port.name for port in case.model.graph.input), inputs, strict=False))
        if not all(isinstance(x, np.ndarray) for x in inputs):
            continue
        if not (folder := exported(site, case, feeds)):
            continue
        for backend in BACKENDS:
            site.load(folder, backend)
            status = outcome(site, case, feeds)
            if status != listed.get(name, "pass").partition(":")[0]:
                found[name, backend] = status
        count += name not in listed
        shutil.rmtree(folder)
        site.reset()
    print(f"part {part}: {count} passed", found)
    assert not found
    passed[part] = count


def test_the_count_that_the_manual_gives(passed):
    if len(passed) < PARTS:
        pytest.skip("this process did not run every part")
    assert sum(passed.values()) >= LEAST_PASSED
