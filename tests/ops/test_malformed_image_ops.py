import numpy as np
import pytest
from support.gpu_tools import check_op, floats

import texelrt

IMAGE = floats(1, 2, 4, 4)
SEQUENCE = floats(3, 1, 2), floats(1, 3, 2), floats(1, 3, 3)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("MaxPool", [IMAGE], {"kernel_shape": [0, 2]}, "window"),
        ("MaxPool", [IMAGE], {"kernel_shape": [2, 2], "auto_pad": "SAME"}, "auto_pad"),
        ("AveragePool", [IMAGE], {"kernel_shape": [2, 2], "pads": [-1, 0, 0, 0]}, "pads"),
        ("Conv", [IMAGE, floats(1, 2, 3, 3)], {"kernel_shape": [2, 2]}, "kernel_shape"),
        ("ConvTranspose", [IMAGE, floats(3, 1, 2, 2)], {}, "weights"),
        ("ConvTranspose", [IMAGE, floats(2, 1, 2, 2)], {"pads": [3, 3, 3, 3]}, "no usable result"),
        ("DeformConv", [IMAGE, floats(1, 2, 2, 2), floats(1, 8, 2, 2)], {}, "offset"),
        ("Col2Im", [floats(1, 4, 5), [4, 4], [2, 2]], {}, "shape"),
        ("Pad", [IMAGE, [1, 1]], {}, "pads"),
        ("Pad", [floats(3), [-3, 2]], {"mode": "edge"}, "empty axis"),
        ("Resize", [IMAGE], {}, "scales or sizes"),
        ("Resize", [IMAGE, None, np.float32([1, 1, np.nan, 2])], {}, "scales"),
        ("Resize", [IMAGE, None, np.float32([1, 1, 1e30, 2])], {}, "limit"),
        ("Resize", [IMAGE, None, None, [1, 2, -4, 4]], {}, "sizes"),
        ("GridSample", [IMAGE, floats(1, 2, 2, 3)], {}, "grid"),
        ("RoiAlign", [IMAGE, floats(1, 4), [1]], {}, "batch index"),
        ("RoiAlign", [IMAGE, np.float32([[0, 0, 1e9, 1e9]]), [0]], {}, "pixels wide"),
        ("GatherElements", [floats(2, 2), [[0, 0, 0]]], {}, "indices"),
        ("GatherND", [floats(2, 2), [[0, 2]]], {}, "out of range"),
        ("Einsum", [floats(2, 3)], {"equation": "ii"}, "diagonal"),
        ("Einsum", [floats(2, 3)], {"equation": "ij->k"}, "new one"),
        ("DFT", [floats(4, 3)], {}, "1 or 2 parts"),
        ("STFT", [floats(1, 8, 1), 0], {}, "steps of 0"),
        ("RNN", SEQUENCE, {"hidden_size": 4}, "W must have"),
        ("RNN", SEQUENCE, {"activations": ["Swish"]}, "activations"),
        ("RNN", [*SEQUENCE, None, np.int32([4])], {}, "sequence_lens"),
    ],
)
def test_the_error_names_the_cause(op, inputs, attributes, message):
    with pytest.raises(texelrt.TexelError, match=message):
        check_op({}, op, *inputs, **attributes)
