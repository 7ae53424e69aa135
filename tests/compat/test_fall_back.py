import os
import pickle
import sys
import types
import warnings

import numpy as np
import onnxruntime
import pytest

import texelrt

X = {"x": np.float32([[1, 2]])}
OURS = "TexelrtExecutionProvider"


def test_a_model_with_no_work_for_the_gpu_goes_to_onnxruntime(classifier, install):
    install(strict=False)
    with pytest.warns(UserWarning, match="runs on onnxruntime.*LinearClassifier") as warned:
        session = onnxruntime.InferenceSession(
            classifier, texelrt.compat.SessionOptions(), onnxruntime.get_available_providers()
        )
        for each in session, pickle.loads(pickle.dumps(session)):
            label, scores = each.run(None, X)
            assert (label.tolist(), scores) == ([4], [{3: 1, 4: 2}])
    assert len(warned) == 1 and OURS not in session.get_providers()
    install()
    with pytest.raises(texelrt.UnsupportedError, match="strict"):
        onnxruntime.InferenceSession(classifier)


def test_a_format_that_is_refused_goes_to_onnxruntime(model, install):
    install(strict=False)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(model.with_suffix(".ort"))
    assert onnxruntime.InferenceSession(model, options).get_providers()[0] == OURS
    with pytest.warns(UserWarning, match="model.ort runs on onnxruntime"):
        session = onnxruntime.InferenceSession(model.with_suffix(".ort"))
    assert session.run(None, X)[0].tolist() == [[9, 12, 15]]


@pytest.mark.parametrize("error", [texelrt.DeviceError("out of memory"), AssertionError()])
def test_a_run_that_fails_is_repeated_there_though_the_file_is_gone(
    model, install, monkeypatch, error
):
    def fail(*arguments, **keywords):
        raise error

    install(strict=False)
    session = onnxruntime.InferenceSession(model)
    model.unlink()
    monkeypatch.setattr(texelrt.InferenceSession, "run", fail)
    with pytest.warns(UserWarning, match="runs on onnxruntime") as warned:
        assert [session.run(None, X)[0].tolist() for _ in range(2)] == [[[9, 12, 15]]] * 2
    assert len(warned) == 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_goes_on(model, install):
    install(strict=False, cpu_forward=False)
    session = onnxruntime.InferenceSession(model)
    session.run(None, X)
    if not (child := os.fork()):
        right = False
        try:
            right = session.run(None, X)[0].tolist() == [[9, 12, 15]]
        finally:
            os._exit(not right)
    assert os.waitpid(child, 0)[1] == 0 and session.get_providers()[0] == OURS


def test_a_method_that_only_onnxruntime_has_moves_the_model(model, install):
    install(strict=False)
    session = onnxruntime.InferenceSession(model)
    assert hasattr(session, "get_input_memory_infos") and not hasattr(session, "nonsense")
    with pytest.warns(UserWarning, match="get_input_memory_infos"):
        assert len(session.get_input_memory_infos()) == 1


@pytest.mark.parametrize(
    ("options", "taken"),
    [
        ({"only": "model"}, True),
        ({"only": ["decoder*", "mod*.onnx"]}, True),
        ({"only": "decoder"}, False),
        ({"only": "*.onnx", "skip": "MODEL.onnx"}, False),
        ({"skip": "odel*"}, True),
    ],
)
def test_patterns_choose_models_in_silence(model, install, options, taken):
    install(**options)
    with warnings.catch_warnings(action="error"):
        session = onnxruntime.InferenceSession(model)
    assert (OURS in session.get_providers()) == taken


def test_a_package_that_came_too_early_is_named(install, monkeypatch):
    package = types.ModuleType("early")
    package.InferenceSession = onnxruntime.InferenceSession
    monkeypatch.setitem(sys.modules, "early", package)
    with pytest.warns(UserWarning, match="early imported"):
        install()
