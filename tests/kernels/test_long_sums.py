"""Large windows and long sums, which each have a schedule of their own."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from onnx import helper
from support.gpu_tools import floats, model_of, relative_error, shaders_run
from support.profiles import DEVICES, lowered, simulated

node = helper.make_node


@pytest.mark.parametrize(
    ("width", "stride", "registers"), [(56, 1, 255), (48, 2, 255), (50, 1, 64)]
)
def test_a_large_depthwise_window_takes_several_pixels(width, stride, registers):
    feeds, w = {"x": floats(1, 32, 30, width)}, floats(32, 1, 7, 7)
    nodes = [
        node("Conv", ["x", "w"], ["h"], group=32, pads=[3] * 4, strides=[stride] * 2),
        node("Transpose", ["h"], ["y"], perm=[0, 2, 3, 1]),
    ]
    model = model_of(nodes, feeds, constants={"w": w})
    got, keys = shaders_run(lowered(model, {"parallelism": 1, "registers": registers}), feeds)
    padded = np.pad(feeds["x"].astype(np.float64), [(0, 0), (0, 0), (3, 3), (3, 3)])
    windows = sliding_window_view(padded, (7, 7), (2, 3))[:, :, ::stride, ::stride]
    assert not any("_rows_" in key for key in keys)
    assert relative_error(got, np.einsum("nchwij,cij->nhwc", windows, w[:, 0])) < 1e-6


@pytest.mark.parametrize("rows", [1, 20])
def test_few_results_share_a_long_sum(rows):
    feeds = {"a": floats(rows, 9000), "b": floats(9000, 12)}
    model = model_of([node("MatMul", ["a", "b"], ["y"])], feeds)
    got, keys = shaders_run(simulated(model, DEVICES["navi21"]), feeds)
    assert len(keys) == 2
    assert relative_error(got, feeds["a"].astype(np.float64) @ feeds["b"]) < 1e-5


@pytest.mark.parametrize(
    ("channels", "window", "is_shared"), [(1280, 3, True), (328, 5, True), (1000, 3, False)]
)
def test_large_tiles_share_a_windows_sum(monkeypatch, channels, window, is_shared):
    """Only a loop that divides evenly is cut: the channels, or else the window's columns."""
    monkeypatch.setattr("texelrt.plan.shares._LEAST_WORK", 1)
    monkeypatch.setattr("texelrt.plan.shares._LEAST_DEPTH", 1500)
    feeds, w, bias = (
        {"x": floats(1, channels, 4, 5)},
        floats(16, channels, window, window),
        floats(16),
    )
    edge = window // 2
    conv = node("Conv", ["x", "w", "bias"], ["y"], pads=[edge] * 4)
    model = model_of([conv], feeds, constants={"w": w, "bias": bias})
    device = replace(DEVICES["h100"], parallelism=1)
    got, keys = shaders_run(simulated(model, device, precision="f16"), feeds)
    padded = np.pad(feeds["x"].astype(np.float64), [(0, 0), (0, 0), (edge, edge), (edge, edge)])
    windows = sliding_window_view(padded, (window, window), (2, 3))
    want = np.einsum("nchwij,fcij->nfhw", windows, w) + bias[:, None, None]
    assert len(keys) == 2 + is_shared  # the input is turned first
    assert relative_error(got, want) < 2e-3
