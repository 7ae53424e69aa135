import json
import os
import pickle
import subprocess
import sys
import threading
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnxruntime.capi import onnxruntime_pybind11_state as state
from support.gpu_tools import assert_close, floats, model_of

import texelrt

# A program that knows only onnxruntime.
PROGRAM = """
import importlib.metadata, importlib.util
import numpy as np
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from onnxruntime.quantization import QuantType

assert importlib.util.find_spec("onnxruntime") and ort.__version__.startswith("1.")
assert importlib.metadata.version("onnxruntime") == ort.__version__
ort.disable_telemetry_events()
options = ort.SessionOptions()
options.optimized_model_filepath = "optimized.onnx"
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
    onnx.checker.check_model(model.parent / "optimized.onnx")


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


@pytest.mark.parametrize("word", ["?", "None"])
def test_a_free_size_keeps_its_word(install, word):
    nodes = [helper.make_node("Relu", ["x"], ["y"])]
    model = model_of(nodes, {"x": floats(1, 1)}, shapes={"x": [word, word]}).SerializeToString()
    want = onnxruntime.InferenceSession(model).get_inputs()[0].shape
    install()
    session = onnxruntime.InferenceSession(model)
    assert session.get_inputs()[0].shape == want == [word, word]
    assert session.run(None, {"x": floats(2, 3)})[0].shape == (2, 3)


def test_wrong_options_are_refused(install):
    with pytest.raises(texelrt.OptionError, match="did you mean 'pack'"):
        install(pak=False)
    with pytest.raises(texelrt.OptionError, match="only is a pattern"):
        install(only=3)


def test_options_give_weights_and_sizes(model, install):
    install()
    onnxruntime.InferenceSession(model)
    options, weights = onnxruntime.SessionOptions(), floats(2, 3)
    value = onnxruntime.OrtValue.ortvalue_from_numpy(weights)
    options.add_initializer("w", value)
    options.add_free_dimension_override_by_name("batch", 4)
    session, x = onnxruntime.InferenceSession(model, options), floats(4, 2)
    assert session.get_inputs()[0].shape == [4, 2]
    assert_close(session.run(None, {"x": x})[0], x @ weights)


def test_a_subclass_may_use_any_name(model, install):
    install()

    class Mine(onnxruntime.InferenceSession):
        def __init__(self, path):
            self.device = self._device = "cpu"
            super().__init__(path)
            self.stats = self._model = self._inputs = self.profile = []

    session = Mine(model)
    assert session.run(None, {"x": [[1, 1]]})[0].tolist() == [[5, 7, 9]]
    assert (session.device, session.stats, session._model_path) == ("cpu", [], str(model))


@pytest.mark.parametrize("strict", [True, False])
def test_errors_are_of_onnxruntimes_classes(model, install, tmp_path, strict):
    (tmp_path / "text.onnx").write_text("hello")
    gather = [helper.make_node("Gather", ["table", "x"], ["y"])]
    lookup = model_of(gather, {"x": np.int64([0])}, constants={"table": floats(3, 200)})
    x = floats(1, 2)

    def opened(source=model):
        return onnxruntime.InferenceSession(source)

    mistakes = [
        lambda: opened(tmp_path / "none.onnx"),
        lambda: opened(tmp_path / "text.onnx"),
        lambda: opened(3),
        lambda: opened().run(None, {}),
        lambda: opened().run(["z"], {"x": x}),
        lambda: opened().run(None, {"x": x, "z": x}),
        lambda: opened().run(None, {"x": x[0]}),
        lambda: opened(lookup.SerializeToString()).run(None, {"x": np.int64([3])}),
    ]
    kinds = [pytest.raises(Exception, mistake).type for mistake in mistakes]  # noqa: B017
    assert kinds[:4] == [state.NoSuchFile, state.InvalidProtobuf, TypeError, ValueError]
    install(strict=strict)
    for kind, mistake in zip(kinds, mistakes, strict=True):
        error = pickle.loads(pickle.dumps(pytest.raises(kind, mistake).value))
        assert isinstance(error, kind) and isinstance(error, texelrt.TexelError | TypeError)


def test_a_scalar_input_takes_one_value_of_any_shape(install):
    x, rate = floats(200), np.float32([2])
    proto = model_of([helper.make_node("Mul", ["x", "rate"], ["y"])], {"x": x, "rate": rate[0]})
    install()
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    assert_close(session.run(None, {"x": x, "rate": rate})[0], x * 2)


def test_run_async_calls_back(model, install):
    install()
    session, ended, seen = onnxruntime.InferenceSession(model), threading.Semaphore(0), {}

    def callback(results, name, error):
        seen[name] = [result.tolist() for result in results], error
        ended.release()

    session.run_async(None, {"x": np.ones((1, 2), np.float32)}, callback, "good")
    session.run_async(None, {"x": floats(3)}, callback, "bad")
    assert ended.acquire(timeout=60) and ended.acquire(timeout=60)
    assert seen["good"] == ([[[5, 7, 9]]], "")
    assert seen["bad"][0] == [] and "rank" in seen["bad"][1]


def test_a_profile_holds_each_run(model, install, tmp_path):
    install()
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "times")
    session = onnxruntime.InferenceSession(model, options)
    for _ in range(2):
        session.run(None, {"x": floats(1, 2)})
    events = json.loads(Path(session.end_profiling()).read_text())
    assert [event["name"] for event in events][1:] == ["model_run"] * 2


def test_opening_a_file_again_reuses_its_plans_until_it_changes(model, install):
    def run():
        session = onnxruntime.InferenceSession(model)
        before = session.stats.plans_built
        result = session.run(None, {"x": [[1, 1]]})[0].tolist()
        return result, session.stats.plans_built - before

    install()
    assert [run(), run()] == [([[5, 7, 9]], 1), ([[5, 7, 9]], 0)]
    times = os.stat(model)
    model.write_bytes(model.read_bytes().replace(np.float32(6).tobytes(), np.float32(7).tobytes()))
    os.utime(model, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert run() == ([[5, 7, 10]], 1)


def test_closing_a_session_leaves_others_of_its_file_open(model, install):
    install()
    first, second = (onnxruntime.InferenceSession(model) for _ in range(2))
    first.close()
    with pytest.raises(texelrt.TexelError, match="closed"):
        first.run(None, {"x": [[1, 1]]})
    assert second.run(None, {"x": [[1, 1]]})[0].tolist() == [[5, 7, 9]]
    second.close()
    assert onnxruntime.InferenceSession(model).stats.plans_built == 0


@pytest.mark.models
def test_magika_finds_the_same_file_types(install):
    from magika import Magika

    def kinds(magika):
        root = Path(__file__).parents[2]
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
