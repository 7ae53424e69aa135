"""Classical models and text, which onnxruntime runs for the host."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from support.gpu_tools import expected, floats, open_session
from support.written import written

import texelrt
import texelrt.compat

pytestmark = pytest.mark.filterwarnings("ignore:these ops run on the host")

STUMP = """nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2], nodes_featureids = [1, 0, 0],
    nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values = [0.1, 0.0, 0.0],
    nodes_truenodeids = [1, 0, 0], nodes_falsenodeids = [2, 0, 0]"""
VOTES = f"{STUMP}, class_treeids = [0, 0], class_nodeids = [1, 2], class_ids = [0, 0]"
MACHINE = 'SVMClassifier<kernel_type = "RBF", kernel_params = [0.5, 0.0, 3.0]'
ROWS, COUNTS = np.float32([[0.3, -2], [1, 0.7], [-1, 0]]), np.int64([[3, 4], [1, 0]])
WORDS = np.array(["An", "apple A day", "an", "Öl"], object)
ML = {
    "probabilities of three classes": f"""{MACHINE}, classlabels_ints = [4, 5, 6],
        vectors_per_class = [1, 1, 1], support_vectors = [1.0, 1.0, 0.0, -1.0, -1.0, 0.0],
        coefficients = [0.5, -1.0, -0.5, 1.0, 0.7, -0.7], rho = [0.2, -0.1, 0.3],
        prob_a = [-2.0, -1.0, -1.5], prob_b = [0.3, 0.1, -0.2]>""",
    "labels that are text": f"""{MACHINE}, classlabels_strings = ["cat", "dog"], rho = [0.1],
        vectors_per_class = [1, 1], support_vectors = [1.0, 1.0, 0.0, -1.0],
        coefficients = [1.0, -1.0]>""",
    "raw scores of two classes": f"""TreeEnsembleClassifier<{VOTES}, classlabels_int64s = [0, 1],
        class_weights = [-0.7, 0.2], base_values = [0.1]>""",
    "one class": f"""TreeEnsembleClassifier<{VOTES}, classlabels_int64s = [0],
        class_weights = [1.0, 1.0]>""",
}
CASES = {name: (f"y, z = ai.onnx.ml.{call}(x)", ROWS, "y z") for name, call in ML.items()} | {
    "a logistic regressor": (
        f"""y = ai.onnx.ml.TreeEnsembleRegressor<{STUMP}, n_targets = 1, target_ids = [0, 0],
        target_treeids = [0, 0], target_nodeids = [1, 2], target_weights = [-1.0, 2.0],
        post_transform = "LOGISTIC">(x)""",
        ROWS,
    ),
    "scaled integers": ("y = ai.onnx.ml.Scaler<offset = [1.5], scale = [0.25]>(x)", COUNTS),
    "normalized integers": ('y = ai.onnx.ml.Normalizer<norm = "L2">(x)', COUNTS),
    "maps": ('p = Softmax(x) y = ai.onnx.ml.ZipMap<classlabels_strings = ["a", "b"]>(p)', ROWS),
    "categories": (
        'y = ai.onnx.ml.CategoryMapper<cats_int64s = [7], cats_strings = ["Öl"]>(x)',
        WORDS,
    ),
    "old labels": ('y = ai.onnx.ml.LabelEncoder<classes_strings = ["x", "an"]>(x)', WORDS, "y", 1),
    "floats as text": ("y = Cast<to = 8>(x)", np.float32([2, 0.3, 4e12])),
    "flags as text": ("t = Cast<to = 8>(x) y = Cast<to = 7>(t)", ROWS > 0),
    "stop words": (
        """y = StringNormalizer<case_change_action = "UPPER", stopwords = ["a", "AN"],
        locale = "C">(x)""",
        WORDS[:3],
    ),
}


def case(nodes, x, outputs="y", ml=3):
    return written(nodes, {"x": x}, outputs, ml=ml), {"x": x}


def assert_agrees(model, feeds, want, **options):
    with open_session(model, strict=False, **options) as session:
        for got, value in zip(session.run(None, feeds), want, strict=True):
            if isinstance(value, list):
                assert got == [pytest.approx(each, rel=1e-5) for each in value]
            else:
                np.testing.assert_array_equal(got, value, strict=True)


@pytest.mark.parametrize("backend", ["vulkan", "webgpu", "gl", "host"])
@pytest.mark.parametrize("name", CASES)
def test_it_gives_onnxruntimes_answer(name, backend):
    model, feeds = case(*CASES[name])
    assert_agrees(model, feeds, expected(model, feeds), backend=backend)


@pytest.mark.parametrize("name", CASES)
def test_without_onnxruntime_it_is_refused_with_the_cure(name, no_onnxruntime):
    with pytest.raises(texelrt.UnsupportedError, match=r"pip install onnxruntime"):
        assert_agrees(*case(*CASES[name]), [])


def test_a_map_is_an_input():
    model = written('y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(x)', {})
    value = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
    kind = onnx.helper.make_map_type_proto(onnx.TensorProto.STRING, value)
    model.graph.input.append(onnx.helper.make_value_info("x", kind))
    assert_agrees(model, {"x": {"b": 2.5}}, [np.float32([[0, 2.5]])])


def test_inputs_that_it_rejects_name_the_node():
    model, feeds = case(CASES["maps"][0], floats(2, 3))
    with pytest.raises(texelrt.InputError, match="ZipMap 'y': onnxruntime says"):
        assert_agrees(model, feeds, [])


def test_the_real_one_is_reached_when_ours_has_its_name():
    model, feeds = case(*CASES["scaled integers"])
    texelrt.compat.install(backend="vulkan")
    try:
        assert_agrees(model, feeds, [np.float32([[0.375, 0.625], [-0.125, -0.375]])])
    finally:
        texelrt.compat.uninstall()


def run_apart(model, program, folder):
    onnx.save(model, folder / "m.onnx")
    command = [sys.executable, "-c", f"import sys, texelrt\n{program}", folder / "m.onnx"]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_stand_in_is_not_taken_for_it(tmp_path):
    program = """sys.modules["onnxruntime"] = None
texelrt.compat.install(backend="host")
__import__("onnxruntime").InferenceSession(sys.argv[1])"""
    result = run_apart(case(*CASES["maps"])[0], program, tmp_path)
    assert "pip install onnxruntime" in result.stderr.splitlines()[-1]


def test_a_model_with_a_gpu_form_does_not_import_it(tmp_path):
    program = """session = texelrt.InferenceSession(sys.argv[1], backend="host")
print(session.run(None, {"x": [-1, 2]})[0], "onnxruntime" in sys.modules)"""
    result = run_apart(case("y = Relu(x)", floats(2))[0], program, tmp_path)
    assert result.stdout == "[0. 2.] False\n", result.stderr


@pytest.mark.parametrize(
    ("nodes", "x"),
    [("y = my.Secret(x)", ROWS), ("y = LpPool<kernel_shape = [1]>(x)", np.ones((1, 1, 2)))],
)
def test_strict_is_not_blamed_for_what_the_host_cannot_run(nodes, x, either_way):
    model, feeds = case(nodes, x)
    model.opset_import.append(onnx.helper.make_opsetid("my", 1))
    with pytest.raises(texelrt.UnsupportedError, match="not supported") as caught:
        open_session(model).run(None, feeds)
    assert "strict" not in str(caught.value)
