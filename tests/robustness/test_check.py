"""`session.check` and `texelrt check`, with faults planted in the shaders."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_node
from support.gpu_tools import CONFIGS, floats, model_of, open_session
from support.profiles import lowered

import texelrt
from texelrt.cli import main
from texelrt.kernels import scalars

FEEDS = {"x": floats(1, 4, 5, 5)}


def network():
    nodes = [
        make_node("Conv", ["x", "w"], ["features"], "first", group=4),
        make_node("Softmax", ["features"], ["shares"], "middle", axis=1),
        make_node("Conv", ["shares", "w"], ["y"], "last", group=4),
    ]
    return model_of(nodes, FEEDS, constants={"w": floats(4, 1, 2, 2)})


@pytest.fixture
def faulty_exp(monkeypatch):
    """A driver whose exp is exp2."""
    apply = scalars.apply
    monkeypatch.setattr(
        scalars, "apply", lambda b, op, *rest: apply(b, {"exp": "exp2"}.get(op, op), *rest)
    )


@pytest.mark.matrix_units
@pytest.mark.parametrize("name", ["vulkan", "texture-channels", "gl"])
def test_a_sound_device_passes_in_halves(name):
    with open_session(network(), precision="f16", **CONFIGS[name]) as session:
        report = session.check(FEEDS)
    assert (report.ok, report.compared, report.unchecked) == (True, 3, [])


def test_only_the_faulty_kernel_is_named(config, faulty_exp):
    with open_session(network(), **config) as session:
        (finding,) = session.check(FEEDS).findings
        assert (finding.value, finding.nodes) == ("shares", ("Softmax 'middle'",))
        assert finding.key in [kernel.key for kernel in session.profile(FEEDS).kernels]


def test_the_first_nan_is_named():
    nodes = [
        make_node("Sqrt", ["x"], ["root"], "root"),
        make_node("MatMul", ["root", "root"], ["y"], "product"),
    ]
    with open_session(model_of(nodes, FEEDS)) as session:
        (finding,) = session.check(FEEDS).findings
    assert finding.nodes == ("Sqrt 'root'",)
    assert "NaN" in finding.problem


def test_an_output_in_pieces_is_compared(faulty_exp):
    feeds = {"x": floats(3000)}
    model = model_of([make_node("Exp", ["x"], ["y"])], feeds)
    with lowered(model, {"binding_bytes": 8192}) as session:
        assert [finding.value for finding in session.check(feeds).findings] == ["y"]


def test_the_host_has_nothing_to_check():
    with pytest.raises(texelrt.OptionError, match="nothing to check"):
        texelrt.InferenceSession(network(), backend="host").check(FEEDS)


@pytest.mark.parametrize("faulty", [False, True])
def test_the_command(tmp_path, capsys, request, faulty):
    if faulty:
        request.getfixturevalue("faulty_exp")
    onnx.save(network(), tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", FEEDS["x"])
    with pytest.raises(SystemExit) as end:
        main(["check", str(tmp_path / "model.onnx"), "-i", str(tmp_path / "x.npy")])
    text = capsys.readouterr().out
    assert end.value.code == int(faulty)
    assert "Driver: " in text
    assert ("Softmax 'middle'" in text and "shader: softmax" in text) == faulty
