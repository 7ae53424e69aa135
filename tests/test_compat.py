import os
import pickle
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from gpu_tools import assert_close, floats, model_of
from onnx import helper

import texelrt

# A program that knows only onnxruntime.
PROGRAM = """
import importlib.util
import numpy as np
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

assert importlib.util.find_spec("onnxruntime") and ort.__version__.startswith("1.")
ort.disable_telemetry_events()
options = ort.SessionOptions()
options.intra_op_num_threads = 2
options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
options.add_session_config_entry("session.intra_op.allow_spinning", "0")
assert "CPUExecutionProvider" in ort.get_available_providers()
providers = [("CPUExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"})]
session = ort.InferenceSession("model.onnx", sess_options=options, providers=providers)
try:
    session.run(None, {"x": np.ones((2, 3), np.float32)})
except InvalidArgument:
    print(session.run(["y"], {"x": np.ones((1, 2), np.float32)}, ort.RunOptions())[0].tolist())
print(ort.get_device(), session.get_providers()[0], session.stats.dispatches)
"""


@pytest.fixture
def model(tmp_path):
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    weights = {"w": np.float32([[1, 2, 3], [4, 5, 6]])}
    proto = model_of(nodes, {"x": floats(1, 2)}, constants=weights, shapes={"x": ["batch", 2]})
    proto.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", 1, ["batch", 3]))
    proto.graph.input.append(helper.make_tensor_value_info("w", 1, [2, 3]))
    proto.producer_name, proto.model_version, proto.doc_string = "maker", 7, "Größe"
    helper.set_model_props(proto, {"character": "a\nb"})
    (tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    return tmp_path / "model.onnx"


@pytest.fixture
def install():
    yield lambda: texelrt.compat.install(backend="vulkan", strict=True)
    texelrt.compat.uninstall()


@pytest.mark.parametrize("hide", ["", "sys.modules['onnxruntime'] = None"], ids=["real", "absent"])
def test_a_program_needs_two_lines(model, hide):
    start = f"import sys\n{hide}\nimport texelrt\ntexelrt.compat.install(strict=True)\n"
    result = subprocess.run(
        [sys.executable, "-c", start + PROGRAM],
        cwd=model.parent,
        env={**os.environ, "PYTHONPATH": str(Path(texelrt.__file__).parent.parent)},
        capture_output=True,
        text=True,
    )
    assert result.stdout == "[[5.0, 7.0, 9.0]]\nGPU TexelrtExecutionProvider 1\n", result.stderr


def test_a_session_describes_itself_as_onnxruntimes_does(model, install):
    def described(session):
        meta = session.get_modelmeta()
        ports = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
        return (
            [[(port.name, port.type, port.shape) for port in group] for group in ports],
            {name: getattr(meta, name) for name in dir(meta) if not name.startswith("_")},
        )

    real = onnxruntime.InferenceSession(model)
    install()
    ours = onnxruntime.InferenceSession(model.read_bytes(), None, ["CUDAExecutionProvider"], [{}])
    assert isinstance(ours, texelrt.InferenceSession)
    assert described(ours) == described(real) == described(pickle.loads(pickle.dumps(ours)))
    feeds = {"x": floats(5, 2)}
    assert_close(ours.run([], feeds)[0], real.run([], feeds)[0])
    texelrt.compat.uninstall()
    assert onnxruntime.InferenceSession is type(real)


def test_options_that_would_change_the_result_are_refused(install):
    install()
    with pytest.raises(texelrt.UnsupportedError, match="weights"):
        onnxruntime.SessionOptions().add_initializer("w", None)
    with pytest.raises(texelrt.OptionError, match="did you mean 'pack'"):
        texelrt.compat.install(pak=False)


@pytest.mark.models
def test_magika_finds_the_same_file_types(install):
    from magika import Magika

    def kinds(magika):
        root = Path(__file__).parent.parent
        names = ["README.md", "LICENSE", "pyproject.toml", "scripts/dev.py", ".ci/run"]
        results = magika.identify_paths([root / name for name in names])
        return [result.output.label for result in results], [result.score for result in results]

    labels, scores = kinds(Magika())
    install()
    magika = Magika()
    assert kinds(magika) == (labels, pytest.approx(scores, abs=1e-3))
    assert len(set(labels)) >= 4 and magika._onnx_session.stats.dispatches


@pytest.mark.models
def test_rapidocr_reads_the_same_text(tmp_path):
    """It imports onnxruntime's names once, so each run has its own process."""
    from PIL import Image, ImageDraw

    lines = ("Shaders run on any GPU", "Invoice 2041: 37.50 EUR")
    picture = Image.new("RGB", (480, 160), "white")
    ImageDraw.Draw(picture).text((20, 20), "\n".join(lines), "black", font_size=32, spacing=30)
    picture.save(tmp_path / "page.png")
    # The models that come with the package are named, so that it can download no others.
    folder = Path(find_spec("rapidocr").origin).parent / "models"
    params = {
        f"{part}.model_path": str(next(folder.glob(f"*_{part.lower()}_*.onnx")))
        for part in ("Det", "Cls", "Rec")
    }
    params["Det.limit_side_len"] = 160  # or it enlarges the picture, which is slow on a CPU
    program = f"import rapidocr\nocr = rapidocr.RapidOCR(params={params!r})\n"
    program += "print(ocr('page.png').txts)\n"
    start = "import texelrt\ntexelrt.compat.install(backend='vulkan', strict=True)\n"
    end = "assert ocr.text_rec.session.session.stats.dispatches"
    env = {**os.environ, "PYTHONPATH": str(Path(texelrt.__file__).parent.parent)}
    real, ours = (
        subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=env, text=True)
        for code in (program, start + program + end)
    )
    assert ours == real and "2041" in ours
