import json
import re

import onnx
import pytest
from support.graph_tools import normal, parse
from support.spirv_tools import complaint


@pytest.fixture
def model(tmp_path):
    text = """g (float[batch, 8] x, string[2] s) => (float[batch, 4] y, string[2] u) {
        ["[red]first"] t = MatMul (x, w)  y = Relu (t)  u = StringConcat (s, s) }"""
    onnx.save(parse(text, opset=20, w=normal(8, 4)), tmp_path / "model.onnx")
    (tmp_path / "s.json").write_text('{"s": ["a", "b"]}')
    return tmp_path / "model.onnx", "-i", tmp_path / "s.json", "--backend", "vulkan"


def test_inspect_shows_kernels_the_host_and_memory(cli, model, tmp_path):
    result = cli("inspect", *model, "--dim", "batch=5", "--shaders", tmp_path / "new" / "folder")
    assert result.status == 0 and "warning" not in result.err
    for row in [
        r"x +tensor\(float\) +\[batch, 8\]",
        r"matmul\w*relu\w+ +\[5, 4\] +MatMul '\[red\]first', Relu 'y'",
        r"StringConcat 'u' +\w.*",
        r"weights +128",
    ]:
        assert re.search(f"^{row} *$", result.out, re.MULTILINE), (row, result.out)
    module, source = sorted((tmp_path / "new" / "folder").iterdir())
    assert module.suffix == ".spv" and not complaint(module.read_bytes())
    assert "main() {" in source.read_text() and source.stem in result.out


def test_inspect_names_a_folder_that_it_cannot_write(cli, model):
    result = cli("inspect", *model, "--shaders", model[0])
    assert result.status == 1 and "cannot write to" in result.err


@pytest.mark.filterwarnings("ignore:these ops run on the host")
def test_bench_profiles(cli, model, tmp_path):
    result = cli("bench", *model, "--runs", "1", "--profile", "--trace", tmp_path / "trace.json")
    assert result.status == 0 and re.search(r"100\.0% .* matmul.*first", result.out)
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"][-1]["dur"] > 0
