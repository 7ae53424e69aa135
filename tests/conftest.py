import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before onnxruntime is first imported

import pytest
from glsl_tools import GLSLANG, complaints
from gpu_tools import CONFIGS
from spirv_tools import Checker

from texelrt.shader import glsl, spirv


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


@pytest.fixture(scope="session", autouse=True)
def valid_glsl(tmp_path_factory):
    """Every fragment shader that tests make must pass glslang, which is slow to start."""
    write, sources = glsl.fragment_source, {}

    def remember(shader, es=True):
        sources[f"{write(shader, True)}// {shader.key}\n"] = None
        return write(shader, es)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(glsl, "fragment_source", remember)
        yield
    if GLSLANG:
        assert not (faults := complaints(list(sources), tmp_path_factory.mktemp("glsl"))), faults
