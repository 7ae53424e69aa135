import numpy as np
import pytest
from support.gpu_tools import check_op, floats

BOXES = np.float32([[0, 0, 14, 14], [3.3, 2.1, 9.7, 6.2], [-4, 5, 30, 12], [6, 6, 6, 6]])


@pytest.mark.parametrize(
    ("mode", "padding_mode", "align_corners"),
    [
        ("linear", "reflection", 1),
        ("nearest", "reflection", 0),
        ("cubic", "zeros", 0),
        ("cubic", "border", 1),
    ],
)
def test_grid_sample_far_outside(config, mode, padding_mode, align_corners):
    attributes = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    check_op(config, "GridSample", floats(2, 3, 4, 5), 2 * floats(2, 5, 3, 2), **attributes)


@pytest.mark.parametrize(("mode", "opset"), [("avg", 10), ("max", 16)])
def test_roi_align_with_samples_that_the_box_decides(config, mode, opset):
    inputs = floats(2, 3, 15, 15), BOXES, [1, 0, 1, 0]
    check_op(config, "RoiAlign", *inputs, mode=mode, output_height=7, output_width=2, opset=opset)


def test_max_roi_pool(config):
    rois = np.column_stack([np.float32([1, 0, 1, 0]), BOXES])
    check_op(config, "MaxRoiPool", floats(2, 3, 7, 8), rois, pooled_shape=[2, 4], spatial_scale=0.5)
