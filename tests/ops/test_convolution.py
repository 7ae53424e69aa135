import numpy as np
import pytest
from onnx.helper import make_node
from support.gpu_tools import assert_close, check_op, expected, floats, model_of, open_session


@pytest.mark.parametrize(
    ("x", "w", "attributes"),
    [
        ((2, 3, 9, 8), (5, 3, 3, 3), {"pads": [1, 1, 1, 1], "strides": [2, 2]}),
        ((1, 7, 11), (4, 7, 3), {"dilations": [2], "pads": [3, 0]}),
        ((1, 8, 6, 5), (8, 1, 3, 3), {"group": 8, "auto_pad": "SAME_LOWER"}),
        ((1, 6, 5, 5), (4, 3, 2, 2), {"group": 2}),
        ((1, 1, 3, 4, 5), (1, 1, 2, 2, 2), {}),
    ],
)
def test_conv(config, x, w, attributes):
    check_op(config, "Conv", floats(*x), floats(*w), floats(w[0]), fixed=[1, 2], **attributes)


def enlarged(shape, pads=1, **resize):
    rank = len(shape) - 2
    nodes = [
        make_node("Resize", ["x", "", "scales"], ["large"], **resize),
        make_node("Conv", ["large", "w", "b"], ["sums"], pads=[pads] * 2 * rank),
        make_node("Relu", ["sums"], ["y"]),
    ]
    constants = {"w": floats(8, 4, *[3] * rank), "b": floats(8)}
    constants["scales"] = np.float32([1, 1] + [2] * rank)
    shapes = {"x": ["n", 4, *"hwd"[:rank]]}
    return model_of(nodes, {"x": floats(*shape)}, constants=constants, shapes=shapes)


@pytest.mark.parametrize(
    ("shape", "options", "taps"),
    [
        ((2, 4, 5, 3), {}, 4),
        ((1, 4, 7), {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}, 2),
        ((1, 4, 2, 3, 2), {}, 27),
        ((1, 4, 5, 3), {"nearest_mode": "floor"}, 9),  # shifted by a pixel
        ((1, 4, 5, 3), {"pads": 0}, 9),
    ],
)
def test_taps_that_read_one_pixel_of_a_doubled_picture_are_merged(shape, options, taps):
    model, feeds = enlarged(shape, **options), {"x": floats(*shape)}
    (want,) = expected(model, feeds)
    with open_session(model) as session:
        assert_close(session.run(None, feeds)[0], want, atol=1e-4)
        assert max(k.flops for k in session.profile(feeds).kernels) == 2 * want.size * 4 * taps


def test_a_doubled_picture_of_any_size(config):
    model = enlarged((2, 4, 5, 3))
    with open_session(model, **config) as session:
        for shape in (2, 4, 5, 3), (2, 4, 3, 6), (1, 4, 1, 1):
            feeds = {"x": floats(*shape)}
            assert_close(session.run(None, feeds)[0], expected(model, feeds)[0], atol=1e-4)
