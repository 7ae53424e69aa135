"""The commands that open a device."""

import re
from dataclasses import fields

import numpy as np
import onnx
import pytest
from support.graph_tools import normal, parse

import texelrt
from texelrt.kernels.kernel import Capabilities
from texelrt.runtime import self_check

ON_GPU = ("--backend", "vulkan", "--strict")


@pytest.fixture
def model(tmp_path):
    text = "g (float[batch, 3] x) => (float[batch, 4] y) { t = MatMul (x, w)  y = Relu (t) }"
    onnx.save(parse(text, w=normal(3, 4)), tmp_path / "modèle 1.onnx")
    return tmp_path / "modèle 1.onnx"


def test_devices_lists_every_device(cli):
    result = cli("devices")
    assert result.status == 0 and re.search(r"^vulkan +0 ", result.out, re.MULTILINE)
    assert all(device.name in result.out for device in texelrt.devices())


def test_run_saves_the_answer(cli, model, tmp_path):
    x, y = tmp_path / "x.npy", tmp_path / "y.npy"
    np.save(x, normal(5, 3))
    assert cli("run", model, "-i", x, "-o", y, "--device", "0", *ON_GPU).status == 0
    np.testing.assert_allclose(np.load(y), np.maximum(normal(5, 3) @ normal(3, 4), 0), atol=1e-5)


def test_run_takes_whole_numbers_in_json_for_floats(cli, model, tmp_path):
    x, y = tmp_path / "x.json", tmp_path / "y.npy"
    x.write_text('{"x": [[1, 0, 0]]}')
    assert cli("run", model, "-i", x, "-o", y, *ON_GPU).status == 0
    np.testing.assert_allclose(np.load(y), np.maximum(normal(3, 4)[:1], 0), atol=1e-5)


def test_run_summarises_the_answer_to_random_inputs(cli, model):
    assert re.search(r"y +float32 +\[30, 4\]", cli("run", model, "--dim", "batch=30", *ON_GPU).out)


def test_bench_reports_times_and_counts(cli, model):
    out = cli("bench", model, "--runs", 3, *ON_GPU).out
    assert re.search(r"median of 3 runs +[\d.]+ ms", out)
    assert re.search(r"dispatches +[1-9]", out) and re.search(r"nodes on the host +0", out)


def test_a_bad_model_is_one_line(cli, model):
    model.write_bytes(model.read_bytes()[:50])
    result = cli("run", model)
    assert result.status == 1 and result.err.count("\n") == 1 and "cut off" in result.err


def test_a_language_model_is_sent_to_chat(cli, model):
    model.write_bytes(b"GGUF\3" + bytes(99))
    assert "texelrt chat" in cli("run", model).err


def test_a_misspelt_input_is_an_error(cli, model, tmp_path):
    np.savez(tmp_path / "in.npz", xx=normal(1, 3))
    result = cli("run", model, "-i", tmp_path / "in.npz", *ON_GPU)
    assert result.status == 1 and "xx" in result.err


def test_the_demo_ranks_by_meaning(cli):
    result = cli("demo", "a sleepy cat", *ON_GPU)
    assert result.status == 0 and "(vulkan, " in result.out
    assert "kitten" in result.out.split("sentence", 1)[1].splitlines()[1]


def test_bench_with_no_model_describes_and_times_the_device(cli, monkeypatch):
    monkeypatch.setattr(self_check, "_verdicts", {})
    asked = "bench", "--backend=gl", "--precision=f32", "--runs=1", "--flag=self_check=true"
    result = cli(*asked)
    assert result.status == 0, result.out + result.err
    assert re.search(r"^plain +passed", result.out, re.M)
    assert all(f"\n{fact.name} " in result.out for fact in fields(Capabilities))
    assert re.search(r"^attention .* f32 .* ms .* ms .*e-0[678]", result.out, re.M)
    assert "need a model" in cli("bench", "--dim", "n=3").err


def test_bench_with_no_model_fails_on_a_wrong_answer(cli, monkeypatch):
    monkeypatch.setattr("texelrt.diagnose.workloads._shares", lambda x: x)
    result = cli("bench", "--backend=host", "--runs=1")
    assert result.status == 1 and re.search(r"^softmax .* WRONG", result.out, re.M)
