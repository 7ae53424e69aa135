import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before onnxruntime is first imported

import pytest
from gpu_tools import CONFIGS
from spirv_tools import Checker

from texelrt.shader import spirv


@pytest.fixture(params=CONFIGS)
def config(request):
    """Session options for each back end and layout. Select one with `-k`."""
    return CONFIGS[request.param]


@pytest.fixture(autouse=True, scope="session")
def no_disk_cache():
    """Counts of compiled shaders must not depend on earlier runs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEXELRT_CACHE_DIR", "")
        yield


@pytest.fixture(scope="session", autouse=True)
def spirv_checker():
    checker = Checker(spirv.write)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spirv, "write", checker.write)
        yield checker


@pytest.fixture(autouse=True)
def valid_spirv(spirv_checker):
    """Every module that a test makes must pass spirv-val."""
    yield
    spirv_checker.check()
