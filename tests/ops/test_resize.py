import numpy as np
import pytest
from onnx import helper
from support.gpu_tools import assert_close, check_op, expected, floats, model_of, open_session

FLOOR = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


def test_nearest_indices_are_exact(config):
    x = floats(72)
    check_op(config, "Resize", x, None, np.float32([300]), want=[x.repeat(300)], **FLOOR)


def test_coordinates_whose_numerators_pass_32_bits(config):
    x, length = floats(50_021), 70_001
    want = [x[np.arange(length) * len(x) // length]]
    check_op(config, "Resize", x, None, None, [length], fixed=[3], want=want, **FLOOR)


def test_a_scale_of_a_third_takes_every_third(config):
    x = floats(30)
    check_op(config, "Resize", x, None, np.float32([1 / 3]), want=[x[::3]], **FLOOR)


@pytest.mark.parametrize(("op", "opset"), [("Upsample", 9), ("Resize", 10)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_forms(config, op, opset, mode):
    scales = np.float32([1, 1, 2.5, 0.75 if op == "Resize" else 2])
    check_op(config, op, floats(1, 3, 4, 8), scales, fixed=[1], mode=mode, opset=opset)


@pytest.mark.parametrize(
    "attributes",
    [
        {"mode": "nearest"},
        {"mode": "linear", "coordinate_transformation_mode": "align_corners"},
        {"mode": "cubic", "coordinate_transformation_mode": "pytorch_half_pixel"},
        {"mode": "linear", "antialias": 1},
    ],
)
def test_new_sizes_compile_nothing(config, attributes):
    def feeds(height, width, *size):
        return {"x": floats(1, 4, height, width), "size": np.array([1, 4, *size])}

    node = helper.make_node("Resize", ["x", "", "", "size"], ["y"], **attributes)
    model = model_of([node], feeds(2, 2, 2, 2), shapes={"x": [1, 4, "h", "w"]})
    compiled = set()
    with open_session(model, **config) as session:
        for sizes in [(11, 7, 5, 13), (13, 9, 7, 11), (17, 5, 3, 15)]:
            assert_close(session.run(None, feeds(*sizes))[0], expected(model, feeds(*sizes))[0])
            compiled.add(session.stats.shaders_compiled)
    assert len(compiled) == 1
