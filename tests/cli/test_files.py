"""Inputs read from files or made up, and outputs written."""

import io
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support.written import written

from texelrt import TexelError
from texelrt.cli import results
from texelrt.cli.feeds import make_feeds

PORTS = [
    SimpleNamespace(name="x", type="tensor(float)", shape=["batch", 3]),
    SimpleNamespace(name="ids", type="tensor(int64)", shape=["batch", "length", None]),
]
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    np.savez("n=2.npz", x=X)
    np.save("pickled.npy", np.array([{}]))
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / f"{encoding}.json").write_text(json.dumps({"x": X.tolist()}), encoding)
    (tmp_path / "ragged.json").write_text("[[1], [2, 3]]")
    for kind in ("npy", "npz", "json", "pb"):
        (tmp_path / f"bad.{kind}").write_text("1,2,3")


@pytest.mark.parametrize(
    "item", ["x=x.npy", "n=2.npz", "utf-8.json", "utf-8-sig.json", "utf-16.json"]
)
def test_an_input_from_a_file_sets_the_sizes_of_random_ones(item, capsys):
    feeds = make_feeds(PORTS, [item], ["length=5"], None)
    np.testing.assert_array_equal(feeds["x"], X)
    assert (feeds["ids"].shape, feeds["ids"].dtype) == ((2, 5, 1), np.int64)
    assert capsys.readouterr().err == "Random inputs: ids [2, 5, 1]\n"


def test_a_whole_shape_can_be_given_and_a_lone_input_needs_no_name():
    assert make_feeds(PORTS, None, None, ["ids=4,5,6"])["x"].shape == (4, 3)
    np.testing.assert_array_equal(make_feeds(PORTS[:1], ["x.npy"], None, None)["x"], X)


@pytest.mark.parametrize(
    "inputs, dims, cause",
    [
        (["x.npy"], [], "NAME=FILE.*x, ids"),
        (["x=x.npy", "n=2.npz"], [], "given twice"),
        (["x=gone.npy"], [], "No such file"),
        (["x=x.csv"], [], ".npy, .npz or .json"),
        (["x=bad.npy"], [], "as .npy"),
        (["x=pickled.npy"], [], "as .npy"),
        (["bad.npz"], [], "as .npz"),
        (["bad.json"], [], "as .json"),
        (["x=bad.pb"], [], "as .pb"),
        (["x=ragged.json"], [], "differ in length"),
        (["x=x.npy"], ["batch=3"], "'batch' is 3, but 2"),
        ([], ["bach=3"], "did you mean 'batch'"),
        ([], ["batch"], "NAME=VALUE"),
        ([], ["batch=-1"], "whole number"),
        ([], ["batch=999999999999"], "the limit"),
    ],
)
def test_bad_inputs_are_refused_with_their_cause(inputs, dims, cause):
    with pytest.raises(TexelError, match=cause):
        make_feeds(PORTS, inputs, dims, None)


def test_outputs_of_any_name_and_type_are_saved(tmp_path):
    outputs = {"file": X.astype(ml_dtypes.bfloat16), "s": [np.array(["é"], object)], "no": None}
    arrays, expected = results.named_arrays(outputs.items()), {"file": X.tolist(), "s.0": ["é"]}
    results.save(arrays, tmp_path / "y.npz")
    results.save(arrays, tmp_path / "y.json")
    with np.load("y.npz") as saved:
        assert {name: value.tolist() for name, value in saved.items()} == expected
    assert json.loads((tmp_path / "y.json").read_text()) == expected
    with pytest.raises(TexelError, match="holds one output"):
        results.save(arrays, tmp_path / "x.npy")
    np.testing.assert_array_equal(np.load("x.npy"), X)


def test_a_summary_shows_names_as_text(capsys):
    results.summarise({"[/b]:cat:\x1b[2J": X, "empty": np.zeros((0, 2))})
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[1:] == [
        r"[/b]:cat:\x1b[2J float32 [2, 3] 0 2.5 5 0 1 2 3 ...",
        "empty float64 [0, 2]",
    ]


def read(type, text):
    Path("given.json").write_text(text, "utf-8")
    port = SimpleNamespace(name="x", type=type, shape=None)
    return make_feeds([port], ["x=given.json"], None, None)["x"]


def test_json_is_read_by_the_inputs_type():
    odd = 2**53 + 1
    assert read("tensor(int64)", f"[{odd}, 1.0, {odd}.0, 1e2]").tolist() == [odd, 1, odd, 100]
    assert read("tensor(uint64)", f"[{2**64 - 1}, 0.0]").tolist() == [2**64 - 1, 0]
    assert read("tensor(double)", '[0.1, "-Infinity", Infinity]').tolist() == [0.1, -np.inf, np.inf]
    assert [x.tolist() for x in read("seq(tensor(int64))", "[[1], [2, 3]]")] == [[1], [2, 3]]
    assert read("map(int64,tensor(float))", '{"3": 0.5}') == {3: 0.5}
    assert read("optional(tensor(float))", "null") is None


@pytest.mark.parametrize(
    ("element", "text", "cause"),
    [
        ("float", "[1, null]", "takes numbers, but its JSON holds null"),
        ("float", '["1.5"]', 'holds the string "1.5"'),
        ("float", "[[1], {}]", "differ in length"),
        ("float", "[1e999]", "cannot hold"),
        ("int64", "[1.5]", "whole numbers, but its JSON holds 1.5"),
        ("int64", "[1e999999999]", "cannot hold"),
        ("string", '["a", 1]', "takes strings"),
        ("float", '{"x": [1], "x": [2]}', "twice"),
    ],
)
def test_bad_json_is_refused_in_its_own_words(element, text, cause):
    with pytest.raises(TexelError, match=cause):
        read(f"tensor({element})", text)


def test_files_that_name_no_input():
    np.savez("one.npz", X)
    onnx.save_tensor(numpy_helper.from_array(X, "x"), "named.pb")
    onnx.save_tensor(numpy_helper.from_array(X), "input_0.pb")
    for ports, item in (PORTS[:1], "one.npz"), (PORTS, "x=one.npz"), (PORTS, "named.pb"):
        np.testing.assert_array_equal(make_feeds(ports, [item], None, None)["x"], X)
    np.testing.assert_array_equal(make_feeds(PORTS, ["input_0.pb"], None, None)["x"], X)
    results.save({"y": X}, Path("y.pb"))
    assert onnx.load_tensor("y.pb") == numpy_helper.from_array(X, "y")


def test_text_and_nan_on_a_narrow_terminal(cli, monkeypatch):
    feeds = {"s": np.array(["é中"], object), "x": np.float32([-1, 0, 1])}
    onnx.save(written("t = Identity(s) y = Log(x)", feeds, "t y"), "m.onnx")
    np.savez("in.npz", s=np.array(["é中".encode()]), x=feeds["x"])
    terminal = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal)
        assert not cli("run", "m.onnx", "--backend", "host", "-i", "in.npz", "-o", "o.json").status
    assert b"\xe9\\u4e2d" in terminal.buffer.getvalue()
    assert json.loads(Path("o.json").read_text()) == {"t": ["é中"], "y": ["NaN", "-Infinity", 0]}
