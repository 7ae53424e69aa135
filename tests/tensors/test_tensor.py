import pickle
import weakref

import numpy as np
import pytest
from onnx import helper
from support.gpu_tools import CONFIGS, assert_close, floats, model_of, open_session

import texelrt


def cache_model():
    """Appends x to a cache, and gives x doubled."""
    nodes = [
        helper.make_node("Concat", ["past", "x"], ["present"], axis=0),
        helper.make_node("Add", ["x", "x"], ["y"]),
    ]
    feeds = {"past": floats(1, 4), "x": floats(1, 4)}
    return model_of(nodes, feeds, ["y", "present"], shapes={"past": ["n", 4]})


def test_a_cache_stays_on_the_device(config):
    rows, past = floats(5, 1, 4), np.zeros((0, 4), np.float32)
    kept = []
    with open_session(cache_model(), **config) as session:
        for x in rows:
            y, past = session.run(None, {"past": past, "x": x}, on_device=["present"])
            assert isinstance(y, np.ndarray) and isinstance(past, texelrt.Tensor)
            assert_close(y, x + x)
            kept.append(past)
        assert past.device == session.device
    # Later runs and closing the session change none of them.
    for count, tensor in enumerate(kept, 1):
        assert (tensor.shape, tensor.dtype) == ((count, 4), np.float32)
        assert_close(np.asarray(tensor), rows[:count, 0])


def test_tensors_pass_between_any_two_sessions(config):
    x, past = floats(1, 4), floats(3, 4)
    with open_session(cache_model(), **config) as first:
        y, present = first.run(None, {"past": past, "x": x}, on_device=True)
    for other in (config, CONFIGS["vulkan"], {"backend": "host", "strict": False}):
        with open_session(cache_model(), **other) as second:
            (longer,) = second.run(["present"], {"past": present, "x": y})
        assert_close(longer, np.concatenate([past, x, x + x]))


def test_dropped_tensors_give_their_memory_back(config):
    feeds = {"past": floats(500, 4), "x": floats(1, 4)}
    with open_session(cache_model(), **config) as session:
        session.run(None, feeds, on_device=True)
        before = session.stats.device_bytes
        held = [session.run(None, feeds, on_device=True) for _ in range(40)]
        taken = session.stats.device_bytes - before
        assert taken >= 35 * feeds["past"].nbytes
        held.clear()
        session.run(None, feeds)
        assert session.stats.device_bytes - before < taken / 4


def test_a_session_keeps_no_values_of_its_first_run():
    x = floats(1, 4)
    with open_session(cache_model()) as session:
        (y,) = session.run(["y"], {"past": x, "x": x})
        fed, result = weakref.ref(x), weakref.ref(y)
        del x, y
        assert fed() is None and result() is None


def test_a_large_tensors_memory_goes_back_at_once():
    feeds = {"past": np.zeros((2**21, 4), np.float32), "x": floats(1, 4)}
    with open_session(cache_model()) as session:
        (present,) = session.run(["present"], feeds, on_device=True)
        held = session.stats.device_bytes
        del present
        assert session.stats.device_bytes <= held - feeds["past"].nbytes


def test_tensors_are_checked_like_arrays():
    x = floats(1, 4)
    with open_session(cache_model()) as session:
        _, present = session.run(None, {"past": x, "x": x}, on_device=True)
        with pytest.raises(texelrt.InputError, match=r"'x' takes the shape \[1, 4\]"):
            session.run(None, {"past": x, "x": present})
        with pytest.raises(texelrt.InputError, match="did you mean 'present'"):
            session.run(None, {"past": x, "x": x}, on_device=["presents"])
        with pytest.raises(texelrt.InputError, match="list of output names"):
            session.run(None, {"past": x, "x": x}, on_device="present")
        (y,) = session.run(["y"], {"past": present, "x": texelrt.Tensor([[1, 2, 3, 4]])})
    assert_close(y, np.float32([[2, 4, 6, 8]]))
    assert repr(present) == "texelrt.Tensor(shape=(2, 4), dtype=float32, on vulkan 0)"
    assert_close(pickle.loads(pickle.dumps(present)).numpy(), np.concatenate([x, x]))


def test_a_tensor_shares_no_memory_with_arrays():
    source = np.float32([1, 2])
    tensor = texelrt.Tensor(source)
    source[0] = tensor.numpy()[1] = 9
    assert tensor.numpy().tolist() == [1, 2]
    assert texelrt.Tensor([0.5]).dtype == np.float32
    with pytest.raises(texelrt.InputError, match="do not make an array"):
        texelrt.Tensor([[1], [2, 3]])


def test_a_session_pickles_with_its_weights_and_options(tmp_path):
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    x, w, path = floats(2, 4), floats(4, 3), tmp_path / "model.onnx"
    path.write_bytes(model_of(nodes, {"x": x}, ["y", "w"], {"w": w}).SerializeToString())
    with texelrt.flags.override(shape_uniforms=False), open_session(path) as session:
        saved = pickle.dumps(session)
    path.unlink()
    with pickle.loads(saved) as copy:
        y, weight = copy.run(None, {"x": x})
        assert_close(y, x @ w)
        weight[:] = 0
        assert_close(copy.run(["w"], {"x": x})[0], w)
        assert copy.device == session.device
        assert copy._context.strict and not copy._context.options.flags.shape_uniforms
