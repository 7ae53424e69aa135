import numpy as np
import onnxruntime
import pytest
from onnx import helper
from support.gpu_tools import assert_close, floats, model_of

import texelrt

WEIGHTS = np.float32([[1, 2, 3], [4, 5, 6]])


@pytest.fixture(params=["texelrt", "onnxruntime"])
def session(request, model, install):
    """On the GPU, and left to onnxruntime, which must take the same bindings."""
    install(skip="*.onnx" if request.param == "onnxruntime" else ())
    return onnxruntime.InferenceSession(model)


def test_pointers_are_read_and_written_at_each_run(session):
    x, y = floats(4, 2), np.zeros((4, 3), np.float32)
    binding = onnxruntime.IOBinding(session)
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, 1, y.shape, y.ctypes.data)
    for _ in range(2):
        x += 1
        session.run_with_iobinding(binding)
        assert_close(y, x @ WEIGHTS)
    binding.bind_output("y", "cpu", 0, np.float32, (3, 3), y.ctypes.data)
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)


def test_values_on_the_host_share_their_memory(session):
    x = floats(4, 2)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", onnxruntime.OrtValue.ortvalue_from_numpy(x))
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    [y] = binding.get_outputs()
    assert (y.shape(), y.data_type(), y.device_name()) == ([4, 3], "tensor(float)", "cpu")
    seen, copy = y.numpy(), binding.copy_outputs_to_cpu()[0]
    x *= 2
    session.run_with_iobinding(binding)
    assert_close(seen, x @ WEIGHTS)
    assert_close(copy * 2, seen)


def test_a_devices_pointer_stands_for_its_value(session):
    x = onnxruntime.OrtValue.ortvalue_from_numpy(floats(100, 2), "cuda", 0)
    y = onnxruntime.OrtValue.ortvalue_from_shape_and_type([100, 3], np.float32, "cuda", 0)
    binding = session.io_binding()
    for first, rows in (0, 100), (10, 5):
        x.update_inplace(given := floats(100, 2, seed=rows))
        want = y.numpy()
        want[first : first + rows] = given[first : first + rows] @ WEIGHTS
        binding.bind_input("x", "cuda", 0, np.float32, [rows, 2], x.data_ptr() + 8 * first)
        binding.bind_output("y", "cuda", 0, np.float32, [rows, 3], y.data_ptr() + 12 * first)
        session.run_with_iobinding(binding)
        assert_close(y.numpy(), want)


def test_values_are_feeds(session):
    x = floats(4, 2)
    feeds = {"x": onnxruntime.OrtValue.ortvalue_from_numpy(x)}
    assert_close(session.run(None, feeds)[0], x @ WEIGHTS)
    assert_close(session.run_with_ort_values(["y"], feeds)[0].numpy(), x @ WEIGHTS)


def test_onnxruntimes_own_objects_mix_with_ours(model, install):
    x, y = floats(4, 2), np.zeros((4, 3), np.float32)
    early = onnxruntime.InferenceSession(model)
    theirs = onnxruntime.OrtValue.ortvalue_from_numpy(y)
    install()
    for session in early, onnxruntime.InferenceSession(model):
        binding, y[:] = onnxruntime.IOBinding(session), 0
        binding.bind_ortvalue_input("x", onnxruntime.OrtValue.ortvalue_from_numpy(x))
        binding.bind_ortvalue_output("y", theirs)
        session.run_with_iobinding(binding)
        assert_close(y, x @ WEIGHTS)


def test_memory_of_another_device_is_never_read(model, install):
    install()
    session = onnxruntime.InferenceSession(model)
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, [4, 2], 4096)
    binding.bind_output("y")
    with pytest.raises(texelrt.UnsupportedError, match="not texelrt's"):
        session.run_with_iobinding(binding)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_cache_that_is_fed_back_stays_on_the_device(install, monkeypatch, device):
    nodes = [
        helper.make_node("Concat", ["past", "x"], ["present"], axis=0),
        helper.make_node("ReduceSum", ["present"], ["y"]),
    ]
    x = np.ones((1, 256), np.float32)
    proto = model_of(nodes, {"past": x, "x": x}, ("y", "present"), shapes={"past": ["n", 256]})
    install()
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    past, read, numpy = onnxruntime.OrtValue.ortvalue_from_numpy(x), [], texelrt.Tensor.numpy
    monkeypatch.setattr(texelrt.Tensor, "numpy", lambda x: read.append(x.shape) or numpy(x))
    for step in range(4):
        binding = session.io_binding()
        binding.bind_ortvalue_input("past", past)
        binding.bind_cpu_input("x", x)
        binding.bind_output("y")
        binding.bind_output("present", device)
        session.run_with_iobinding(binding)
        y, past = binding.get_outputs()
        assert y.numpy().item() == 256 * (step + 2)
    assert read == [(1, 1)]  # and from then on the sum comes with its run
    assert_close(past.numpy(), np.ones((5, 256), np.float32))
