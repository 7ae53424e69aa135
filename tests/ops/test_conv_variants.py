import pytest
from support.gpu_tools import check_op, floats


@pytest.mark.parametrize(
    ("x", "w", "attributes"),
    [
        ((2, 3, 4, 5), (3, 2, 2, 2), {"strides": [2, 2]}),
        ((1, 5, 7), (5, 3, 7), {"strides": [3], "pads": [4, 1], "output_padding": [2]}),
        ((1, 4, 3, 4), (4, 3, 3, 2), {"group": 2, "strides": [2, 1], "dilations": [3, 2]}),
        ((1, 4, 3, 3), (4, 1, 3, 3), {"group": 4, "strides": [2, 2], "auto_pad": "SAME_LOWER"}),
        ((1, 1, 2, 3, 2), (1, 1, 1, 2, 3), {"strides": [3, 1, 2], "output_shape": [4, 3, 4]}),
    ],
)
def test_conv_transpose(config, x, w, attributes):
    bias = floats(w[1] * attributes.get("group", 1))
    check_op(config, "ConvTranspose", floats(*x), floats(*w), bias, fixed=[1, 2], **attributes)


def test_col2im(config):
    window = {"strides": [2, 3], "dilations": [2, 1], "pads": [1, 0, 1, 2]}
    check_op(config, "Col2Im", floats(2, 12, 9), [6, 7], [2, 3], fixed=[1, 2], **window)


def test_deform_conv(config):
    inputs = floats(2, 4, 5, 4), floats(6, 2, 2, 3), floats(2, 24, 3, 3), floats(6)
    window = {"group": 2, "offset_group": 2, "strides": [2, 1], "pads": [1, 1, 0, 0]}
    check_op(config, "DeformConv", *inputs, floats(2, 12, 3, 3), fixed=[1, 3], **window)
