import pytest
from onnx import helper
from support.gpu_tools import expected, floats, model_of, open_session, relative_error

import texelrt
from texelrt.backends.vulkan.replay import Replay

FEEDS = {"a": floats(32, 16), "b": floats(16, 32)}
MODEL = model_of([helper.make_node("MatMul", ["a", "b"], ["y"])], FEEDS)


def key_of(session):
    (kernel,) = session.profile(FEEDS).kernels
    return kernel.key


@pytest.mark.parametrize(("second", "changed"), [(0.5, 1), (0.99, 0)])
def test_a_clear_winner_serves_later_sessions(monkeypatch, tmp_path, second, changed):
    with open_session(MODEL, cache_dir=tmp_path) as session:
        default = key_of(session)

        def clock(replay, symbols, feeds):
            return [1.0 if s.shader.key == default else second for s in replay._plan.steps]

        monkeypatch.setattr(Replay, "profile", clock)
        result = session.tune(FEEDS, tries=2)
        assert (result.default_seconds, result.kernels_changed) == (1.0, changed)
        assert result.tuned_seconds == (second if changed else 1.0)
    with open_session(MODEL, cache_dir=tmp_path) as later:
        assert (key_of(later) != default) == changed
        assert later.stats.shaders_compiled == 0
        assert relative_error(later.run(None, FEEDS)[0], expected(MODEL, FEEDS)[0]) < 1e-5


def test_the_host_has_nothing_to_tune():
    with pytest.raises(texelrt.UnsupportedError, match="no schedules"):
        texelrt.InferenceSession(MODEL, backend="host").tune(FEEDS)


def test_a_large_input_is_copied_whole():
    feeds = {"x": floats(1025, 1027)}
    model = model_of([helper.make_node("Neg", ["x"], ["y"])], feeds)
    with open_session(model) as session:
        assert (session.run(None, feeds)[0] == -feeds["x"]).all()
