"""Attention stays one kernel on every device, and gives what float64 does."""

from functools import partial

import numpy as np
import pytest
from onnx import helper
from support.gpu_tools import floats, model_of, open_session, relative_error, shaders_run
from support.profiles import DEVICES, simulated

from texelrt.kernels.attention.blockings import Blocking
from texelrt.kernels.compute import ComputeTarget
from texelrt.kernels.sums import Split, Units

LIMITS = {"f32": 1e-5, "f16": 2e-3}
LOWEST = np.finfo(np.float32).min


def inputs(queries, keys, size, outputs=None, heads=2, shared=2, batch=1):
    return {
        "q": floats(batch, heads, queries, size),
        "k": floats(batch, shared, keys, size)[:, :, ::-1].copy(),
        "v": floats(batch, shared, keys, outputs or size),
    }


def exact(feeds, bias=0.0):
    q, k, v = (feeds[name].astype(np.float64) for name in "qkv")
    k, v = (x.repeat(q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3]) + bias
    powers = np.exp(scores - scores.max(axis=3, keepdims=True))
    return powers / powers.sum(axis=3, keepdims=True) @ v


def fused(feeds, **attributes):
    node = helper.make_node("Attention", list(feeds), ["y"], **attributes)
    return model_of([node], feeds, opset=23)


def spelled(feeds):
    nodes = [
        helper.make_node("Transpose", ["k"], ["kt"], perm=[0, 1, 3, 2]),
        helper.make_node("MatMul", ["q", "kt"], ["dots"]),
        helper.make_node("Mul", ["dots", "scale"], ["scaled"]),
        helper.make_node("Add", ["scaled", "mask"], ["scores"]),
        helper.make_node("Softmax", ["scores"], ["p"]),
        helper.make_node("MatMul", ["p", "v"], ["y"]),
    ]
    return model_of(nodes, feeds, constants={"scale": np.float32(feeds["q"].shape[3] ** -0.5)})


@pytest.mark.parametrize("name", DEVICES)
@pytest.mark.parametrize("size", [64, 128, 256])
def test_each_device_has_one_kernel_for_each_head(name, size):
    precision = "f16" if DEVICES[name].matrix else "f32"
    feeds = inputs(40, 70, size, heads=1, shared=1)
    got, keys = shaders_run(simulated(fused(feeds), DEVICES[name], precision=precision), feeds)
    assert [key.split("_")[0] for key in keys] == ["attention"]
    assert relative_error(got, exact(feeds)) < LIMITS[precision]


@pytest.mark.parametrize("name", ["tgl", "renoir", "h100", "bifrost", "browser", "intel webgpu"])
@pytest.mark.parametrize(("size", "heads", "keys"), [(64, 9, 300), (256, 3, 70), (20, 6, 5)])
def test_a_single_query_shares_its_keys_among_workgroups(name, size, heads, keys):
    feeds = inputs(1, keys, size, heads=heads, shared=3)
    got, shaders = shaders_run(simulated(fused(feeds), DEVICES[name]), feeds)
    assert all(key.startswith("attention") for key in shaders)
    assert len(shaders) == (1 if keys == 5 else 2)
    assert relative_error(got, exact(feeds)) < LIMITS["f32"]


def masks(queries, keys):
    row, column = np.ogrid[keys - queries : keys, :keys]
    padding = np.zeros((2, 1, 1, keys), np.float32)
    padding[0, ..., : keys - 10], padding[1] = -np.inf, LOWEST
    far = np.where(column < 100, -3e30, -2e30) + 0 * row
    return {
        "causal": np.where(column <= row, 0, LOWEST),
        "window": np.where((column <= row) & (column > row - 150), 0, -np.inf),
        "holes": np.where((column + row) % 97 < 40, 0, -np.inf),
        "padding": padding,
        "slopes": -0.3 * abs(column - row),
        "all far down": far,
    }


@pytest.mark.parametrize("kind", masks(2, 300))
@pytest.mark.parametrize(("name", "queries"), [("h100", 70), ("tgl", 35), ("navi21", 1)])
def test_keys_are_skipped_only_where_they_have_no_weight(kind, name, queries):
    precision = "f16" if DEVICES[name].matrix else "f32"
    feeds = inputs(queries, 300, 16, batch=2)
    feeds["mask"] = masks(queries, 300)[kind].astype(np.float32)
    got, keys = shaders_run(simulated(spelled(feeds), DEVICES[name], precision=precision), feeds)
    assert not keys[0].startswith("attention")  # the bounds come first
    assert relative_error(got, exact(feeds, feeds["mask"])) < LIMITS[precision]


@pytest.mark.parametrize(
    ("upper", "dropped", "kernels"), [(0, LOWEST, 1), (0, -3, 3), (1, LOWEST, 1)]
)
def test_a_triangle_that_is_spelled_in_numbers_is_a_band(upper, dropped, kernels):
    feeds, node = inputs(270, 270, 16, heads=2, shared=2), helper.make_node
    model = spelled(feeds)
    constants = {"one": 1, "zero": 0, "low": dropped}
    steps = [
        *(node("Constant", [], [name], value_float=float(x)) for name, x in constants.items()),
        node("Constant", [], ["square"], value_ints=[270, 270]),
        node("Expand", ["one", "square"], ["ones"]),
        node("Trilu", ["ones"], ["triangle"], upper=upper),
        node("Equal", ["triangle", "zero"], ["hidden"]),
        node("Where", ["hidden", "low", "zero"], ["mask"]),
    ]
    model.graph.node.extend(steps)
    got, keys = shaders_run(simulated(model, DEVICES["tgl"]), feeds)
    triangle = np.tri(270).T if upper else np.tri(270)
    assert relative_error(got, exact(feeds, np.where(triangle, 0, dropped))) < LIMITS["f32"]
    assert len(keys) == kernels


def test_masked_keys_are_not_read():
    feeds = inputs(20, 600, 16)
    want = exact(feeds, np.where(np.arange(600) <= np.arange(20)[:, None], 0, -np.inf))
    feeds["v"][:, :, 300:] = np.nan
    got, keys = shaders_run(simulated(fused(feeds, is_causal=1), DEVICES["tgl"]), feeds)
    assert relative_error(got, want) < LIMITS["f32"]
    assert len(keys) == 1


@pytest.mark.parametrize("name", ["tgl", "h100"])
@pytest.mark.parametrize(
    ("queries", "keys", "before", "ahead"),
    [(290, 290, -1, 0), (150, 300, 40, 0), (70, 300, 0, 0), (90, 270, 70, 33), (330, 260, 20, 5)],
)
def test_a_band_needs_no_pass_over_its_mask(name, queries, keys, before, ahead):
    """In the last case, the last queries have no key, and ONNX gives zeros for them."""
    feeds, precision = inputs(queries, keys, 16), "f16" if DEVICES[name].matrix else "f32"
    distance = np.arange(queries)[:, None] - np.arange(keys)
    near = (distance >= -ahead) & ((distance <= before) | (before < 0))
    want = exact(feeds, np.where(near, 0, LOWEST)) * near.any(axis=1, keepdims=True)
    window = {"left_window_size": before, "right_window_size": ahead}
    model = model_of([helper.make_node("Attention", list(feeds), ["y"], **window)], feeds, opset=25)
    got, shaders = shaders_run(simulated(model, DEVICES[name], precision=precision), feeds)
    assert relative_error(got, want) < LIMITS[precision]
    assert sum("_rows" in key for key in shaders) <= 1  # which finds the queries with no key


@pytest.mark.parametrize("name", ["h100", "bmg", pytest.param("", marks=pytest.mark.matrix_units)])
def test_scores_that_keep_rising_move_the_peak(name):
    feeds = inputs(40, 200, 16)
    feeds["mask"] = np.arange(200, dtype=np.float32) * np.linspace(-1, 1, 40, dtype="f4")[:, None]
    opened = partial(simulated, profile=DEVICES[name]) if name else open_session
    got, _ = shaders_run(opened(spelled(feeds), precision="f16"), feeds)
    assert relative_error(got, exact(feeds, feeds["mask"])) < LIMITS["f16"]


@pytest.mark.matrix_units
@pytest.mark.parametrize(("precision", "disable"), [("f32", "subgroups"), ("f16", "")])
@pytest.mark.parametrize("stepped", [False, True])
def test_ragged_tiles_on_a_driver(monkeypatch, precision, disable, stepped):
    def choices(target, kernel):
        units = Units.best(target.capabilities, kernel.core.halves)
        (m, n, _), split = units.shape, Split(2, 1) if units.subgroup else Split(2, 4)
        unit = n * split.columns
        return [Blocking(2 * m, 4 * unit, unit, split, 2 * unit * stepped)]

    monkeypatch.setattr(ComputeTarget, "choices", choices)
    feeds = inputs(19, 150, 12, outputs=18, batch=2) | {"mask": masks(19, 150)["padding"]}
    session = open_session(spelled(feeds), precision=precision, disable=disable)
    got, keys = shaders_run(session, feeds)
    assert [key.split("_")[0] for key in keys] == ["attention"]
    assert relative_error(got, exact(feeds, feeds["mask"])) < LIMITS[precision]


@pytest.mark.parametrize(("summed", "fuses"), [(-1, True), (-2, False)])
def test_a_softmax_that_is_written_out(summed, fuses):
    feeds, node = inputs(24, 24, 16), helper.make_node
    nodes = [
        node("Transpose", ["k"], ["kt"], perm=[0, 1, 3, 2]),
        node("MatMul", ["q", "kt"], ["scores"]),
        node("ReduceMax", ["scores", "last"], ["peak"]),
        node("Sub", ["scores", "peak"], ["shifted"]),
        node("Exp", ["shifted"], ["powers"]),
        node("ReduceSum", ["powers", "summed"], ["total"]),
        node("Div", ["powers", "total"], ["p"]),
        node("MatMul", ["p", "v"], ["y"]),
    ]
    constants = {"last": np.array([-1]), "summed": np.array([summed])}
    model = model_of(nodes, feeds, constants=constants, opset=18)
    got, keys = shaders_run(simulated(model, DEVICES["tgl"]), feeds)
    scores = feeds["q"].astype(np.float64) @ feeds["k"].swapaxes(2, 3)
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    assert (len(keys) == 1) == fuses
    assert relative_error(got, powers / powers.sum(summed, keepdims=True) @ feeds["v"]) < 1e-5


@pytest.mark.parametrize("name", ["tgl", "h100"])
@pytest.mark.parametrize("keys", [16, 32, 96])
def test_values_past_the_last_key_are_not_read(monkeypatch, name, keys):
    """Whole steps of a tile lie past the end, where the next head's values are."""

    def choices(target, kernel):
        units = Units.best(target.capabilities, kernel.core.halves)
        split = Split(1, 1) if units.subgroup else Split(4, 16)
        rows, columns = units.shape[0] * split.rows, units.shape[1] * split.columns
        return [Blocking(rows, 64, columns, split, 32 if units.subgroup else 8)]

    monkeypatch.setattr(ComputeTarget, "choices", choices)
    feeds, precision = inputs(5, keys, 16), "f16" if DEVICES[name].matrix else "f32"
    want = exact(feeds)
    feeds["v"][:, 1] = np.nan
    got, _ = shaders_run(simulated(fused(feeds), DEVICES[name], precision=precision), feeds)
    assert relative_error(got[:, 0], want[:, 0]) < LIMITS[precision]


@pytest.mark.parametrize("scale", [0.3, -0.3, 3e4])
@pytest.mark.parametrize("kind", ["window", "padding"])
def test_a_scale_of_the_keys_or_the_scores_meets_masked_tiles(scale, kind):
    """Halves hold these inputs, so only the weights are rounded, however large the scores."""
    feeds, node = inputs(70, 300, 16, batch=2), helper.make_node
    feeds = {name: np.round(8 * x) / 8 for name, x in feeds.items()}
    want = exact(feeds | {"q": feeds["q"] * (2.0 * scale)}, masks(70, 300)[kind])
    feeds["mask"] = masks(70, 300)[kind].astype(np.float32)
    nodes = [
        node("Transpose", ["k"], ["kt"], perm=[0, 1, 3, 2]),
        node("Mul", ["kt", "half"], ["halved"]),
        node("MatMul", ["q", "halved"], ["dots"]),
        *spelled(feeds).graph.node[2:],
    ]
    model = model_of(nodes, feeds, constants={"half": np.float32(0.5), "scale": np.float32(scale)})
    got, _ = shaders_run(simulated(model, DEVICES["h100"], precision="f16"), feeds)
    assert relative_error(got, want) < LIMITS["f16"]


@pytest.mark.parametrize("name", ["apple", "intel webgpu"])
def test_turned_tiles(monkeypatch, name):
    blocking = Blocking(32, 32, 32, Split(4, 8), 8, turned=True)
    monkeypatch.setattr(ComputeTarget, "choices", lambda target, kernel: [blocking])
    feeds = inputs(37, 70, 20, outputs=26)
    got, _ = shaders_run(simulated(fused(feeds), DEVICES[name]), feeds)
    assert relative_error(got, exact(feeds)) < LIMITS["f32"]


@pytest.mark.parametrize("lean", [False, True])
@pytest.mark.parametrize("name", ["apple", "navi31", "h100"])
def test_many_steps_of_channels_and_of_keys(monkeypatch, name, lean):
    on_matrices = bool(DEVICES[name].matrix)
    split = Split(2, 1) if on_matrices else Split(4, 8)
    blocking = Blocking(32, 96, 32, split, 32, lean=lean)
    monkeypatch.setattr(ComputeTarget, "choices", lambda target, kernel: [blocking])
    feeds, precision = inputs(37, 200, 72, outputs=26), "f16" if on_matrices else "f32"
    got, _ = shaders_run(simulated(fused(feeds), DEVICES[name], precision=precision), feeds)
    assert relative_error(got, exact(feeds)) < LIMITS[precision]


def test_a_band_that_starts_below_the_first_queries():
    feeds, node = inputs(150, 300, 16), helper.make_node
    model = spelled(feeds)
    steps = [
        *(
            node("Constant", [], [name], value_float=x)
            for name, x in [("zero", 0.0), ("low", -1e31)]
        ),
        node("Constant", [], ["one"], value_float=1.0),
        node("Constant", [], ["shape"], value_ints=[150, 300]),
        node("Constant", [], ["diagonal"], value_int=-70),
        node("Expand", ["one", "shape"], ["ones"]),
        node("Trilu", ["ones", "diagonal"], ["triangle"], upper=0),
        node("Equal", ["triangle", "zero"], ["hidden"]),
        node("Where", ["hidden", "low", "zero"], ["mask"]),
    ]
    model.graph.node.extend(steps)
    got, keys = shaders_run(simulated(model, DEVICES["h100"], precision="f16"), feeds)
    assert len(keys) == 1
    assert relative_error(got, exact(feeds, np.where(np.tri(150, 300, -70), 0, -1e31))) < 2e-3
