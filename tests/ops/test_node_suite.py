"""ONNX's node tests. Each passes, or has just the outcome that node_cases/ lists for it."""

import re

import numpy as np
import onnx
import pytest
from onnx import helper
from support import node_suite

import texelrt.backend

PARTS = 48
# Vulkan runs every part, and the others a fixed sixteenth.
RUNS = [("vulkan", part) for part in range(PARTS)]
RUNS += [("webgpu", part) for part in range(7, PARTS, 16)]
# llvmpipe is very slow on the `pack_*_expanded` cases, which are in the even parts.
RUNS += [("gl", part) for part in range(9, PARTS, 16)]


def assert_as_listed(names, backend, strict):
    cases, listed = node_suite.cases(), node_suite.listed(strict)
    outcomes = {n: node_suite.run_case(cases[n], backend=backend, strict=strict) for n in names}
    found = {n: outcome.summary for n, outcome in outcomes.items() if outcome.status != "pass"}
    assert found == {name: listed[name] for name in names if name in listed}


@pytest.mark.parametrize(("backend", "part"), RUNS)
def test_strict(backend, part):
    assert_as_listed(list(node_suite.cases())[part::PARTS], backend, strict=True)


@pytest.mark.matrix_units
def test_products_of_halves():
    def multiplies_halves(case):
        halves = (
            x.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16 for x in case.model.graph.input
        )
        return any(halves) and re.search("attention|matmul|gemm|conv", case.name)

    names = [name for name, case in node_suite.cases().items() if multiplies_halves(case)]
    assert names
    assert_as_listed(names, "vulkan", strict=True)


@pytest.mark.parametrize("part", range(4))
def test_the_rest_with_the_host(part):
    assert_as_listed(list(node_suite.listed(strict=True))[part::4], "vulkan", strict=False)


@pytest.mark.parametrize(("strict", "least"), [(True, 1999), (False, 2217)])
def test_enough_pass(strict, least):
    cases, listed = node_suite.cases(), node_suite.listed(strict)
    assert listed.keys() <= cases.keys()
    assert len(cases) - len(listed) >= least


def test_a_wrong_answer_is_seen():
    case = node_suite.cases()["add"]
    ((inputs, (total,)),) = case.data_sets
    changed = type(case)(**{**vars(case), "data_sets": [(inputs, [total * np.float32(1.01)])]})
    assert node_suite.run_case(changed, backend="vulkan", strict=True).status == "WRONG"


def test_one_node():
    node, x = helper.make_node("Sub", ["a", "b"], ["y"]), np.float32([5, 7])
    results = texelrt.backend.run_node(node, [x, np.float32(2)], backend="vulkan", strict=True)
    assert results["y"].tolist() == results[0].tolist() == [3, 5]
    with pytest.raises(texelrt.InputError, match="1 values were given"):
        texelrt.backend.run_node(node, [x])
    with pytest.raises(texelrt.OptionError, match="gpu="):
        texelrt.backend.prepare(onnx.ModelProto(), "CUDA")
