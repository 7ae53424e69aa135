import numpy as np
import onnx.parser
import pytest
from onnx import helper, numpy_helper
from support.gpu_tools import assert_close, check_op, expected, floats, model_of, open_session

from texelrt import InputError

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


def resizing(arithmetic, inputs="", **constants):
    header = '<ir_version: 10, opset_import: ["" : 21]>'
    model = onnx.parser.parse_model(
        f"{header} g (float[1,3,h,w] x{inputs}) => (float[1,3,a,b] y) {{ {arithmetic} }}"
    )
    model.graph.initializer.extend(
        numpy_helper.from_array(x, name) for name, x in constants.items()
    )
    return model


COMPUTED = {
    "sizes": resizing(
        "s = Shape<start=2>(x) f = Cast<to=1>(s) m = ReduceMin(f) k = Div(side, m) p = Mul(k, f) "
        "r = Floor(p) i = Cast<to=7>(r) z = Concat<axis=0>(first, i) "
        'y = Resize<mode="linear">(x, "", "", z)',
        side=np.float32([16]),
        first=np.int64([1, 3]),
    ),
    "scales": resizing(
        's = Shape(x) f = Cast<to=1>(s) k = Div(to, f) y = Resize<mode="linear">(x, "", k)',
        to=np.float32([1, 3, 32.5, 20.5]),
    ),
    "fed scales": resizing('y = Resize<mode="linear">(x, "", k)', ", float[4] k"),
}


@pytest.mark.parametrize("name", COMPUTED)
def test_new_pictures_share_a_plan(name):
    with open_session(COMPUTED[name]) as session:
        for step in range(12):
            feeds = {"x": floats(1, 3, 40 + step, 60 + 3 * step)}
            if name == "fed scales":
                feeds["k"] = np.float32([1, 1, 0.3101 + step / 100, 1.2703 + step / 50])
            (got,), (want,) = session.run(None, feeds), expected(COMPUTED[name], feeds)
            np.testing.assert_allclose(got, want, atol=1e-4)
        assert session.stats.plans_built <= 3


def test_a_bad_scale_is_refused_after_a_good_one():
    with open_session(COMPUTED["fed scales"]) as session:
        session.run(None, {"x": floats(1, 3, 4, 4), "k": np.float32([1, 1, 2, 2])})
        for bad in 0, -2, np.nan, np.inf:
            with pytest.raises(InputError, match="do not suit"):
                session.run(None, {"x": floats(1, 3, 4, 4), "k": np.float32([1, 1, 2, bad])})
