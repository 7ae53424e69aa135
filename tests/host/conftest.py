import sys

import pytest


@pytest.fixture
def no_onnxruntime(monkeypatch):
    """texelrt cannot import it. The tests' own tools, which did so earlier, still have it."""
    monkeypatch.setitem(sys.modules, "onnxruntime", None)


@pytest.fixture(params=["with", "without"])
def either_way(request):
    if request.param == "without":
        request.getfixturevalue("no_onnxruntime")
