"""Published models in Chromium, against onnxruntime's CPU."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from models.test_pretrained import MINILM
from models.test_vision_and_audio import printed
from support import language_tools, model_files
from support.gpu_tools import relative_error

from benchmarks.workloads import images, pad
from texelrt.cli.demo import SENTENCES

pytestmark = pytest.mark.models


def compare(site, path, runs, limit=1e-4):
    oracle = language_tools.oracle(path)
    for feeds in runs:
        (got,) = site.run(feeds).values()
        error = relative_error(got, oracle.run(None, feeds)[0])
        print(got.shape, f"{error:.1e}")
        assert error < limit


def first_layer(path, folder):
    """Of a quantized model. A last bit can change a code, and each layer multiplies the changes.

    Over all six, onnxruntime differs from itself by 0.12 when its optimizations are turned on.
    """
    model = onnx.load(path)
    name = "/encoder/layer.0/output/LayerNorm/Add_1_output_0"
    del model.graph.output[:]
    model.graph.output.append(
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
    )
    onnx.save(model, folder / "layer.onnx")
    return folder / "layer.onnx"


@pytest.mark.parametrize(
    ("file", "precision", "limit"),
    [("model", "f32", 1e-4), ("model", "f16", 1e-2), ("model_quantized", "f32", 1e-2)],
)
def test_minilm(site, backend, tmp_path, file, precision, limit):
    path, rng = hf_hub_download(MINILM, f"onnx/{file}.onnx"), np.random.default_rng(0)
    path = first_layer(path, tmp_path) if file == "model_quantized" else path
    dims = {"batch_size": (1, 8), "sequence_length": (1, 128)}
    site.open(path, backend, dims, precision=precision)
    batches = [[16], [1], [9, 4, 7], [1] * 8, [128], [70, 33]]
    runs = (pad([rng.integers(1, 30000, n) for n in each], max(each)) for each in batches)
    compare(site, path, runs, limit)


def test_resnet50(site, backend):
    path, rng = language_tools.resnet50(), np.random.default_rng(0)
    site.open(path, backend, {"batch": (1, 2)})
    compare(site, path, ({"image": images(rng, count)} for count in (1, 2)))


def test_rapidocr_recognizer(site, backend):
    path = model_files.in_package("rapidocr", "rec")
    site.open(path, backend, {"x:0": (1, 2), "x:3": range(32, 321, 16)})
    shapes = (1, 48, 96), (2, 48, 160), (1, 48, 320)
    compare(site, path, ({"x": printed(*shape)} for shape in shapes))


def test_the_demo_searches_the_sentences_that_are_typed(site):
    command = [sys.executable, "-m", "texelrt", "demo", "--web", "--backend", "webgpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url, browser = server.stdout.readline().split()[1], site.browser
            assert url.startswith("http://127.0.0.1:")
            browser.visit(url)
            browser.until("results.children.length || !error.hidden")
            assert browser.call("() => results.firstChild.firstChild.textContent") in SENTENCES
            mine = "The bus is late again\nOur café serves crêpes <b>daily</b>\nIt snowed"
            browser.call(
                "(text) => { sentences.value = text; query.value = 'food'; query.oninput(); }", mine
            )
            browser.until("results.children.length === 3")
            assert browser.call("() => results.firstChild.innerText").startswith(
                mine.split("\n")[1]
            )
        finally:
            server.terminate()
    assert server.returncode == 0
