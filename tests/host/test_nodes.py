"""Nodes that ONNX's reference implementation gets wrong, or lacks."""

import numpy as np
import pytest
from onnx.helper import make_node
from support.gpu_tools import check, check_op, expected, floats, model_of
from support.written import written

import texelrt

HOST = {"backend": "host", "strict": False}
X, SQUARE = floats(2, 4, 5, 6), {"kernel_shape": [2, 3], "strides": [2, 2]}
RNN = floats(3, 2, 4), floats(1, 5, 4), floats(1, 5, 5), None
CASES = [
    ("Softmax", [X], {"opset": 11}),
    ("BatchNormalization", [X, *abs(floats(4, 4))], {"opset": 9}),
    ("ConvTranspose", [X, floats(4, 2, 2, 3), floats(4)], {"group": 2}),
    ("MaxPool", [X], {"outputs": 2, "auto_pad": "SAME_LOWER", **SQUARE}),
    ("MaxPool", [X], {"kernel_shape": [3, 3], "pads": [1, 1, 2, 2]}),
    ("MaxPool", [X], {"kernel_shape": [2, 2], "pads": [1, 1, 1, 1], "ceil_mode": 1}),
    ("AveragePool", [X], {"ceil_mode": 1, "count_include_pad": 1, **SQUARE}),
    ("GridSample", [X, floats(2, 3, 3, 2)], {"mode": "cubic", "padding_mode": "border"}),
    ("Resize", [floats(1, 1, 7, 7), None, None, np.int64([1, 1, 17, 17])], {"mode": "cubic"}),
    ("Resize", [floats(1, 1, 7, 2), None, None, np.int64([1, 1, 17, 1])], {"mode": "linear"}),
    ("RoiAlign", [X, np.float32([[0, 0, 3, 3]]), np.int64([1])], {"opset": 10}),
    ("ReduceMean", [np.int32([2**30] * 4)], {}),
    ("Slice", [X, *np.int64([[-9], [-99], [2], [-1]])], {}),
    ("Unsqueeze", [X], {"opset": 11, "axes": [3, 0]}),
    ("QuantizeLinear", [np.float32([1e30, 1]), np.float32(0.5), np.int8(3)], {}),
    ("RNN", [*RNN, np.int32([3, 1])], {"hidden_size": 5, "outputs": 2}),
    ("Upsample", [X, np.float32([1, 1, 2, 2])], {"opset": 9, "mode": "linear"}),
]


@pytest.mark.parametrize(("op_type", "inputs", "options"), CASES, ids=[case[0] for case in CASES])
def test_the_host_agrees_with_onnxruntime(op_type, inputs, options, no_onnxruntime):
    check_op(HOST, op_type, *inputs, **options)


def test_what_only_a_faulty_reference_could_run_is_refused_with_the_cure(no_onnxruntime):
    for strict in (False, True):
        with pytest.raises(texelrt.UnsupportedError, match=r"Unsqueeze.*pip install onnxruntime"):
            check_op({"strict": strict}, "Unsqueeze", np.zeros((2, 3)), opset=11, axes=[2, 0])


def test_onnxruntime_runs_it():
    check_op(HOST, "Unsqueeze", np.zeros((2, 3)), opset=11, axes=[2, 0])


def test_float64_runs_where_the_reference_is_right():
    x = X.astype(np.float64)
    check_op(HOST, "MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4)
    sizes = np.int64([2, 4, 10, 9])
    node = make_node("Resize", ["x", "", "", "to"], ["y"], mode="cubic")
    model = model_of([node], {"x": X}, constants={"to": sizes})
    want = expected(model, {"x": X})[0].astype(np.float64)
    check_op(HOST, "Resize", x, None, None, sizes, want=[want], mode="cubic")


A, B, NINE = np.float32([[1], [2], [9]])
PAIR = "s = SequenceConstruct(a, b)"
JOINED = "y = ConcatFromSequence<axis = 0>(t)"
SEQUENCES = [
    *((f"{PAIR} t = SequenceInsert(s, x, p) {JOINED}", place) for place in (-2, -1, 0, 1, 2)),
    (f"s = SequenceEmpty() t = SequenceInsert(s, x, p) {JOINED}", 0),
    (f"{PAIR} t = SequenceInsert(s, x) y = ConcatFromSequence<axis = -1, new_axis = 1>(t)", 0),
    *((f"{PAIR} t = SequenceErase(s, p) {JOINED}", place) for place in (-2, 1)),
    (f"{PAIR} t = SequenceErase(s) y = SequenceLength(t)", 0),
    (f"{PAIR} y = SequenceAt(s, p)", -2),
    ("t = SplitToSequence<axis = -1>(m, p) y = SequenceAt(t, one)", 3),
    ("t = SplitToSequence<axis = 1>(m, p) y = SequenceAt(t, one)", [1, 0, 4]),
    ("t = SplitToSequence<keepdims = 0>(m) y = SequenceAt(t, one)", 0),
]


def sequence_case(nodes, place):
    feeds = {"a": A, "b": B, "x": NINE, "m": floats(2, 5), "p": np.array(place)}
    return written(nodes, feeds, constants={"one": np.array(1)}), feeds


@pytest.mark.parametrize(("nodes", "place"), SEQUENCES)
def test_sequences_need_no_onnxruntime(nodes, place, no_onnxruntime):
    check(*sequence_case(nodes, place), **HOST)


@pytest.mark.parametrize("call", ["SequenceInsert(s, x, p)", "SequenceErase(s, p)"])
def test_a_position_outside_a_sequence_is_an_error(call):
    with pytest.raises(texelrt.InputError, match="position 3 is out of range"):
        check(*sequence_case(f"{PAIR} t = {call} {JOINED}", 3), want=[A], **HOST)
