import numpy as np
import pytest
from support.gpu_tools import check_op, floats


def test_the_constant_may_be_infinite(config):
    want = [np.float32([np.inf, 1, 2, np.inf])]
    check_op(config, "Pad", np.float32([1, 2]), [1, 1], np.float32(np.inf), fixed=[1, 2], want=want)


@pytest.mark.parametrize("mode", ["reflect", "wrap", "edge"])
def test_pads_longer_than_the_axis(config, mode):
    x = np.float32([1, 2, 3])
    check_op(config, "Pad", x, [4, 4], mode=mode, want=[np.pad(x, 4, mode)])


@pytest.mark.parametrize("mode", ["constant", "reflect", "wrap", "edge"])
def test_negative_pads_crop_first(config, mode):
    x = np.arange(30).reshape(5, 6) + 5_000_000_000
    want = [np.pad(x[1:, :-2], [(0, 2), (3, 0)], mode)]
    check_op(config, "Pad", x, [3, -1, -2, 2], None, [-1, 0], mode=mode, fixed=[1, 3], want=want)


def test_pads_as_attributes(config):
    check_op(config, "Pad", floats(2, 3), pads=[0, 1, 2, 0], value=1.5, opset=7)
