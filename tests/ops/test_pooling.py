import numpy as np
import pytest
from support.gpu_tools import check_op, floats


def test_a_window_past_the_padding_counts_only_what_it_covers(config):
    x = np.arange(1, 17, dtype=np.float32).reshape(1, 1, 4, 4)
    want = [np.float32([[[[6, 7.5], [12, 13.5]]]])]
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1}
    check_op(config, "AveragePool", x, want=want, **window)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("AveragePool", {"pads": [1, 0, 2, 1], "dilations": [2, 1], "ceil_mode": 1}),
        ("AveragePool", {"pads": [1, 0, 1, 1], "count_include_pad": 1, "ceil_mode": 1}),
        ("AveragePool", {"auto_pad": "SAME_LOWER"}),
        ("LpPool", {"p": 3, "pads": [1, 1, 0, 0]}),
    ],
)
def test_pools(config, op, attributes):
    check_op(config, op, floats(2, 3, 8, 7), kernel_shape=[3, 2], strides=[2, 2], **attributes)


@pytest.mark.parametrize("storage_order", [0, 1])
def test_max_pool_gives_the_first_of_equal_peaks(config, storage_order):
    x = floats(2, 3, 3, 4, 5).round()
    window = {"kernel_shape": [2, 2, 3], "pads": [0, 1, 1, 1, 0, 1], "strides": [1, 2, 2]}
    check_op(config, "MaxPool", x, outputs=2, storage_order=storage_order, **window)


@pytest.mark.parametrize("op", ["GlobalMaxPool", "GlobalLpPool"])
def test_global_pools(config, op):
    check_op(config, op, floats(2, 3, 5, 7))


@pytest.mark.parametrize("op", ["AveragePool", "MaxPool", "LpPool"])
def test_a_window_larger_than_the_image(language, op):
    check_op(language, op, floats(1, 2, 2, 4), kernel_shape=[3, 2], strides=[3, 2])
