import pytest
from support.gpu_tools import check_op, floats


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
