import os
import zlib

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before onnxruntime is first imported

import pytest
from platformdirs import user_cache_path
from support.glsl_tools import GLSLANG, complaints
from support.gpu_tools import CONFIGS
from support.spirv_tools import Checker

from texelrt.backends import choose_device
from texelrt.shader import glsl, spirv

# Most of the quick suite's time is LLVM compiling for Mesa's software drivers, and these halve it.
# Mesa's own passes, which regroup arithmetic as a GPU's driver does, stay on.
QUICK_LLVM = {"GALLIVM_PERF": "nopt", "LP_NATIVE_VECTOR_WIDTH": "128"}
LAYOUTS = [name for name, options in CONFIGS.items() if name != options["backend"]]


def pytest_addoption(parser):
    parser.addoption(
        "--matrix-units", action="store_true", help="require Vulkan's cooperative matrices"
    )


def pytest_configure(config):
    if config.option.markexpr == "not models":
        for name, value in QUICK_LLVM.items():
            os.environ.setdefault(name, value)
    if config.option.matrix_units:
        os.environ["LP_NATIVE_VECTOR_WIDTH"] = "256"  # lavapipe has matrices at no other width
    # Mesa's cache does not tell these settings apart, and a texture's code from others crashes.
    variant = "-".join(["mesa", *(os.environ.get(name, "") for name in QUICK_LLVM)])
    os.environ["MESA_SHADER_CACHE_DIR"] = str(user_cache_path("texelrt-tests") / variant)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A case runs on each back end and in one of the other layouts. The slow suite has the rest."""
    for item in items:
        layout = item.callspec.params.get("config") if hasattr(item, "callspec") else None
        if layout in LAYOUTS:
            turn = zlib.crc32(item.name.replace(layout, "").encode()) % len(LAYOUTS)
            if layout != LAYOUTS[turn]:
                item.add_marker(pytest.mark.models)


@pytest.fixture(autouse=True, scope="session")
def required_matrix_units(pytestconfig):
    if pytestconfig.option.matrix_units:
        device = choose_device("vulkan", None)
        assert "cooperative_matrix" in device.features, f"{device.name} has no matrix units"


@pytest.fixture(params=CONFIGS)
def config(request):
    """Session options for each back end and layout. Select one with `-k`."""
    return CONFIGS[request.param]


@pytest.fixture(autouse=True, scope="session")
def no_disk_cache():
    """Counts of compiled shaders must not depend on earlier runs, nor on a first self check."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEXELRT_CACHE_DIR", "")
        patch.setenv("TEXELRT_SELF_CHECK", "false")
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
