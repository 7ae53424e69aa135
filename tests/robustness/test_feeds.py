"""Feeds as users really give them, and feeds that are wrong."""

import numpy as np
import pytest
from onnx.helper import make_node
from support.gpu_tools import assert_close, floats, model_of, open_session

import texelrt

X, IDS = floats(3, 4), np.array([2, -1, 0])
GOOD = {"pixels": X, "ids": IDS}


def model():
    nodes = [make_node("Gather", ["pixels", "ids"], ["rows"], "lookup")]
    nodes.append(make_node("Add", ["rows", "pixels"], ["y"], "sum"))
    return model_of(nodes, GOOD, shapes={"pixels": [-1, 4], "ids": ["?"]})


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def misaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


FORMS = [
    lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    lambda x: x[::-1].copy()[::-1],
    np.asfortranarray,
    read_only,
    misaligned,
    lambda x: x.astype(x.dtype.newbyteorder(">")),
    lambda x: x.tolist(),
    lambda x: x.astype(np.float64),
    lambda x: x.astype(np.int32) if x.dtype.kind == "i" else x,
    np.ma.asarray,
    memoryview,
]


def test_ordinary_forms_give_the_same_result(config):
    with open_session(model(), **config) as session:
        for form in FORMS:
            (y,) = session.run(("y",), {name: form(x) for name, x in GOOD.items()})
            assert_close(y, X[IDS] + X)
        assert session.stats.plans_built == 1


WRONG = [
    ({"pixels": X}, "no value was given for the input 'ids'"),
    ({"pixel": X, "ids": IDS}, "no input 'pixel'.*'pixels'"),
    ({**GOOD, 3: X}, "no input 3"),
    ([X, IDS], "a dict from input names"),
    ({**GOOD, "pixels": X[0]}, r"takes rank 2, \[\?, 4\], not \[4\]"),
    ({**GOOD, "pixels": X.T}, r"takes the shape \[\?, 4\], not \[4, 3\]"),
    ({**GOOD, "ids": IDS[:2]}, r"Add 'sum'.*\[2, 4\] and \[3, 4\]"),
    ({**GOOD, "ids": IDS + 1}, "out of range, in Gather 'lookup'"),
    ({**GOOD, "ids": IDS + 2**32}, "out of range"),
    ({**GOOD, "ids": IDS - 3}, "out of range"),
    ({**GOOD, "pixels": X[:0]}, "out of range"),
    ({**GOOD, "ids": IDS / 4}, "int64, which cannot hold these float64 values"),
    ({**GOOD, "ids": [0, 1, 2**70]}, "not an array of int64"),
    ({**GOOD, "pixels": X.astype(float) * 1e300}, "cannot hold"),
    ({**GOOD, "pixels": X * 1j}, "complex"),
    ({**GOOD, "pixels": [[1, 2], [3]]}, "not an array of float32"),
    ({**GOOD, "pixels": "cat.png"}, "not an array of float32"),
    ({**GOOD, "pixels": None}, "cannot hold"),
    ({**GOOD, "pixels": np.broadcast_to(0.0, (2**40, 4))}, "the limit is"),
    ({**GOOD, "pixels": np.broadcast_to(X[0], (2**40, 4))}, "the limit is"),
]


def test_wrong_feeds_are_named_and_the_session_goes_on(config):
    with open_session(model(), **config) as session:
        for feeds, message in WRONG:
            with pytest.raises(texelrt.InputError, match=message):
                session.run(None, feeds)
            assert_close(session.run(None, GOOD)[0], X[IDS] + X)


@pytest.mark.parametrize("names", ["y", ["z"], [["y"]], 3])
def test_wrong_output_names(names):
    with open_session(model()) as session, pytest.raises(texelrt.InputError, match="output"):
        session.run(names, GOOD)


def test_results_belong_to_the_caller(config):
    nodes = [make_node("Neg", ["x"], ["y"])]
    nodes += [make_node("Identity", [name], [f"same_{name}"]) for name in "xyw"]
    outputs, x = ["y", "same_x", "same_y", "same_w"], X.copy()
    with open_session(model_of(nodes, {"x": x}, outputs, {"w": 2 * X}), **config) as session:
        first = session.run(None, {"x": x})
        for result in session.run(None, {"x": x}):
            result += 1
        last = session.run(None, {"x": x})
        session.run(None, {"x": 5 * x})
    for results in (first, last):
        np.testing.assert_array_equal(results, [-X, X, -X, 2 * X])


def test_names_stay_text(config, tmp_path, capsys):
    name = '*/ }\n#error ../[red]\x1b[2J"é'
    feeds = {name: X}
    odd = model_of([make_node("Neg", [name], [name * 2], name)], feeds, [name * 2])
    with open_session(odd, print_shader="all", cache_dir=tmp_path, **config) as session:
        assert_close(session.run(None, feeds)[0], -X)
    printed = "".join(capsys.readouterr())
    assert "unary_neg" in printed
    assert "\x1b[2J" not in printed and "\n#error" not in printed
