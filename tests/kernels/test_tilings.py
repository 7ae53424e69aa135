"""Every way of tiling must give the same product, since tuning may choose any of them."""

import numpy as np
import pytest
from onnx import helper
from support.gpu_tools import floats, model_of, open_session, relative_error, shaders_run
from support.profiles import DEVICES, lowered, simulated

from texelrt.backends.vulkan.statistics import is_too_large
from texelrt.kernels.compute import ComputeTarget
from texelrt.kernels.kernel import Probe
from texelrt.kernels.products import Tiling
from texelrt.kernels.sums import Split, Units

pytestmark = pytest.mark.matrix_units

LIMITS = {"f32": 1e-5, "f16": 2e-3}


def run_with(monkeypatch, choose, model, feeds, precision, **flags):
    """Gives the result, and the keys of the shaders."""

    def choices(target, kernel):
        return [choose(Units.best(target.capabilities, kernel.core.halves))]

    monkeypatch.setattr(ComputeTarget, "choices", choices)
    with open_session(model, precision=precision, **flags) as session:
        keys = [kernel.key for kernel in session.profile(feeds).kernels]
        return session.run(None, feeds)[0], keys


@pytest.mark.parametrize("precision", LIMITS)
@pytest.mark.parametrize(
    ("split", "down", "across", "steps", "transposed"),
    [(Split(2, 2), 2, 1, 2, False), (Split(1, 2, 2), 1, 2, 1, True), (Split(2, 1), 1, 3, 1, False)],
)
def test_a_product_with_ragged_edges(
    monkeypatch, precision, split, down, across, steps, transposed
):
    def choose(units):
        m, n, k = units.shape
        return Tiling(
            split.rows * down * m, split.columns * across * n, split.depth * steps * k, split
        )

    a, b = floats(37, 43), floats(43, 30)
    feeds = {
        "a": a.T.copy() if transposed else a,
        "b": b.T.copy() if transposed else b,
        "c": floats(37, 30),
    }
    node = helper.make_node("Gemm", list(feeds), ["y"], transA=transposed, transB=transposed)
    got, keys = run_with(monkeypatch, choose, model_of([node], feeds), feeds, precision)
    assert len(keys) == 1
    assert relative_error(got, a.astype(np.float64) @ b + feeds["c"]) < LIMITS[precision]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "tiling",
    [Tiling(32, 48, 16, Split(4, 4, 2), turned=True), Tiling(24, 64, 4, Split(2, 16), turned=True)],
)
def test_turned_tiles(monkeypatch, tiling, transposed):
    a, b = floats(37, 43), floats(70, 43)
    feeds = {"a": a.T.copy() if transposed else a, "b": b}
    model = model_of(
        [helper.make_node("Gemm", list(feeds), ["y"], transA=transposed, transB=1)], feeds
    )
    got, _ = run_with(monkeypatch, lambda units: tiling, model, feeds, "f32")
    assert relative_error(got, a.astype(np.float64) @ b.T) < LIMITS["f32"]
    got, _ = shaders_run(simulated(model, DEVICES["navi21"]), feeds)  # which sees races
    assert relative_error(got, a.astype(np.float64) @ b.T) < LIMITS["f32"]


@pytest.mark.parametrize("name", DEVICES)
def test_the_tiles_that_each_device_takes_for_a_large_product(monkeypatch, name):
    """The tiling is chosen for a large product, and then run on a small one."""
    device, choose, chosen = DEVICES[name], ComputeTarget.choose, []

    def planned(target, kernel):
        chosen.append(choose(target, kernel))
        raise StopIteration

    for precision, limit in LIMITS.items():
        large = {"a": np.zeros((1024, 1024), np.float32), "b": np.zeros((1024, 1024), np.float32)}
        feeds = {"a": floats(70, 75), "b": floats(75, 136)}
        node = helper.make_node("MatMul", ["a", "b"], ["y"])
        monkeypatch.setattr(ComputeTarget, "choose", planned)
        session = simulated(model_of([node], large), device, precision=precision)
        with session, pytest.raises(StopIteration):
            session.run(None, large)
        monkeypatch.setattr(ComputeTarget, "choose", lambda target, kernel: chosen[-1])
        with simulated(model_of([node], feeds), device, precision=precision) as session:
            (got,) = session.run(None, feeds)
        assert relative_error(got, feeds["a"].astype(np.float64) @ feeds["b"]) < limit


def test_a_kernel_that_spills_gives_way_to_a_leaner_one_which_the_cache_keeps(tmp_path):
    feeds = {"a": floats(256, 64), "b": floats(64, 256)}
    model, asked = model_of([helper.make_node("MatMul", ["a", "b"], ["y"])], feeds), []

    def spilling(shaders):
        asked.append(shaders[0].key)
        return {asked[0]}

    def run():
        session = lowered(model, {"registers": 160, "parallelism": 2}, cache_dir=str(tmp_path))
        session._context.engine.target.probe = Probe(spilling)
        return shaders_run(session, feeds)

    got, keys = run()
    assert keys == asked[-1:] != asked[:1]
    assert relative_error(got, feeds["a"].astype(np.float64) @ feeds["b"]) < LIMITS["f32"]
    count = len(asked)
    assert run()[1] == keys
    assert len(asked) == count


@pytest.mark.parametrize(
    ("figures", "too_large"),
    [
        ({"Spill Count": 0, "Instruction Count": 9000}, False),
        ({"Spill Count": 15}, True),
        ({"Spilled VGPRs": 0, "Subgroups per SIMD": 3}, False),
        ({"Spilled VGPRs": 0, "Subgroups per SIMD": 2}, True),
    ],
)
def test_what_a_driver_says_of_a_kernel_that_is_too_large(figures, too_large):
    assert is_too_large(figures) == too_large
