"""The schedules for matrices of known layout, which only the simulator and NVIDIA's GPUs have."""

import random

import numpy as np
import pytest
from onnx import helper
from support import simulator
from support.gpu_tools import floats, model_of, relative_error, shaders_run
from support.graph_tools import normal, parse
from support.profiles import DEVICES, simulated
from support.spirv_tools import complaint

from texelrt.backends.buffers import weight_key
from texelrt.kernels import quads
from texelrt.kernels.compute import ComputeTarget
from texelrt.kernels.products import Tiling
from texelrt.kernels.storage import Paired
from texelrt.kernels.sums import Split
from texelrt.shader import spirv

KNOWN = ["h100", "h100 reordered"]
SIZES = (9, 16, 24, 32, 33, 48, 64, 70, 96, 136, 192)


def probed(layout):
    words = np.full(quads.PROBE_BYTES // 4, simulator.POISON, np.uint32)
    simulator.dispatch(quads.probe(), [words], [], (1, 1), quads=layout)
    return quads.from_probe(words.view(np.uint8))


@pytest.mark.parametrize("name", [*KNOWN, "h100 unknown layout"])
def test_the_probe_finds_the_layout(name):
    assert probed(DEVICES[name].quads) == DEVICES[name].quads


def test_a_driver_that_runs_nothing_has_no_known_layout():
    assert quads.from_probe(np.zeros(quads.PROBE_BYTES, np.uint8)) is None


def dense(rng):
    rows, depth, columns = rng.choice(SIZES), rng.choice([*SIZES, 256, 320]), rng.choice(SIZES)
    x, w, bias = floats(rows, depth), normal(depth, columns), normal(columns)
    turned = rng.random() < 0.3
    feeds = {"x": x.T.copy() if turned else x, "skip": floats(rows, columns, seed=1)}
    graph = f"""g (float[a, b] x, float[n, {columns}] skip) => (float[n, {columns}] y) {{
        z = Gemm <transA = {int(turned)}> (x, w, bias)  sum = Add (z, skip)
        bent = {rng.choice(["Relu", "Softplus"])} (sum)  y = MatMul (bent, next)
    }}"""
    last = normal(columns, columns)
    total = x.astype(np.float64) @ w + bias + feeds["skip"]
    want = (np.maximum(total, 0) if "Relu" in graph else np.logaddexp(total, 0)) @ last
    return parse(graph, w=w, bias=bias, next=last), feeds, want


def convolution(rng):
    channels, filters, edge = rng.choice([8, 24, 32, 64]), rng.choice(SIZES), rng.choice([5, 8, 11])
    x, w, last = (
        floats(2, channels, edge, edge),
        normal(filters, channels, 3, 3),
        normal(16, filters, 1, 1),
    )
    graph = f"""g (float[n, {channels}, h, w] x) => (float[n, 16, h, w] y) {{
        z = Conv <pads = [1, 1, 1, 1]> (x, window)  y = Conv (z, last)
    }}"""
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    want = np.einsum("nchwij,fcij,gf->nghw", windows, w, last[:, :, 0, 0], optimize=True)
    return parse(graph, window=w, last=last), {"x": x}, want


def gated(rng):
    x, width = floats(rng.choice(SIZES), rng.choice(SIZES)), rng.choice(SIZES[1:])
    gate, up = normal(2, x.shape[1], width)
    graph = f"""g (float[n, {x.shape[1]}] x) => (float[n, {width}] y) {{
        a = MatMul (x, gate)  b = MatMul (x, up)  s = Sigmoid (a)  t = Mul (a, s)  y = Mul (t, b)
    }}"""
    a, b = x.astype(np.float64) @ gate, x.astype(np.float64) @ up
    return parse(graph, gate=gate, up=up), {"x": x}, a / (1 + np.exp(-a)) * b


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("case", [dense, convolution, gated])
def test_any_straight_tiling_gives_the_product(monkeypatch, case, seed):
    rng = random.Random(seed)
    (model, feeds, want), share = case(rng), rng.random()

    def choose(target, kernel):
        choices = target.choices(kernel)
        return choices[int(share * len(choices))]

    monkeypatch.setattr(ComputeTarget, "choose", choose)
    session = simulated(model, DEVICES[rng.choice(KNOWN)], precision="f16")
    got, keys = shaders_run(session, feeds)
    assert any("_straight" in key for key in keys)
    assert relative_error(got, want) < 2e-3


@pytest.mark.parametrize("depth", [128, 200, 320])
def test_two_left_tiles_take_turns(monkeypatch, depth):
    tiling = Tiling(32, 64, 64, Split(1, 2, 2), straight=True, doubled=True)
    monkeypatch.setattr(ComputeTarget, "choose", lambda target, kernel: tiling)
    x, w = floats(40, depth), normal(depth, 72)
    model = parse(f"g (float[n, {depth}] x) => (float[n, 72] y) {{ y = MatMul (x, w) }}", w=w)
    got, _ = shaders_run(simulated(model, DEVICES["h100"], precision="f16"), {"x": x})
    assert relative_error(got, x.astype(np.float64) @ w) < 2e-3


def plans_of(session):
    """A list that gains each plan that the session loads."""
    plans, load = [], session._context.engine.load
    session._context.engine.load = lambda plan: plans.append(plan) or load(plan)
    return plans


@pytest.mark.parametrize("rank", [0, 3, 20, -1])
@pytest.mark.parametrize("size", [40, 64])
def test_attention_whose_weights_stay_in_registers(monkeypatch, size, rank):
    """Later keys score higher, so that the peaks move."""
    feeds = {name: floats(1, 2, 150, size, seed=at) for at, name in enumerate("qkv")}
    feeds["k"] *= np.linspace(0.5, 8, 150, dtype=np.float32)[:, None]
    feeds = {name: x.astype(np.float16) for name, x in feeds.items()}
    q, k, v = (x.astype(np.float64) for x in feeds.values())
    powers = np.exp(q @ k.swapaxes(2, 3) / np.sqrt(size)) * np.tri(150)
    node = helper.make_node("Attention", list(feeds), ["y"], is_causal=1)
    monkeypatch.setattr(ComputeTarget, "choose", lambda t, kernel: t.choices(kernel)[rank])
    model = model_of([node], feeds, opset=23)
    with simulated(model, DEVICES["h100 reordered"], precision="f16") as session:
        plans, (got,) = plans_of(session), session.run(None, feeds)
    assert any("matrix_of_words" in step.shader.text for step in plans[0].steps)
    assert relative_error(got, powers / powers.sum(3, keepdims=True) @ v) < 3e-3


def test_every_kernel_reads_the_one_copy_of_a_paired_weight():
    table = normal(70, 96).astype(np.float16)
    model = parse(
        """g (int64[n] ids) => (float16[n, 70] y) {
            x = Gather (table, ids)  turned = Transpose (table)  y = MatMul (x, turned)
        }""",
        table=table,
    )
    with simulated(model, DEVICES["h100"], precision="f16", shape_uniforms=False) as session:
        plans = plans_of(session)
        for ids in np.array([69]), np.arange(3, 43):
            (got,) = session.run(None, {"ids": ids})
            assert relative_error(got, table[ids].astype(np.float64) @ table.T) < 2e-3
    ((_, storage),) = {weight_key(x) for plan in plans for x in plan.constants}
    assert isinstance(storage, Paired)


def test_a_decoders_weights_are_not_paired():
    weight, x = normal(96, 64).astype(np.float16), floats(1, 1, 1, 96).astype(np.float16)
    model = parse(
        """g (float16[1, 1, 1, 96] x, float16[1, 1, n, 64] keys, float16[1, 1, n, 64] values)
            => (float16[1, 1, m, 64] new_keys, float16[1, 1, m, 64] new_values) {
            y = MatMul (x, weight)
            new_keys = Concat <axis = 2> (keys, y)  new_values = Concat <axis = 2> (values, y)
        }""",
        weight=weight,
    )
    feeds = {"x": x} | dict.fromkeys(["keys", "values"], np.zeros((1, 1, 3, 64), np.float16))
    with simulated(model, DEVICES["h100"], precision="f16") as session:
        plans, (got, _) = plans_of(session), session.run(None, feeds)
    assert relative_error(got[:, :, 3:], x.astype(np.float64) @ weight) < 2e-3
    assert plans[0].constants and not any(isinstance(x.storage, Paired) for x in plans[0].constants)


def test_their_modules_are_valid():
    model, feeds, _ = dense(random.Random(0))
    with simulated(model, DEVICES["h100"], precision="f16") as session:
        plans = plans_of(session)
        session.run(None, feeds)
    for shader in quads.probe(), *(step.shader for step in plans[0].steps):
        assert not complaint(spirv.write(shader, spirv.Dialect(True, True)))
