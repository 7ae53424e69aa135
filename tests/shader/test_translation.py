"""Our SPIR-V converts to MSL and HLSL with SPIRV-Cross, which is how MoltenVK reaches Metal."""

import shutil
import subprocess
from dataclasses import replace
from unittest.mock import Mock

import pytest
from support.gpu_tools import open_session
from support.kernel_kinds import cases

from texelrt.shader import spirv

ENTRY = {"msl": "kernel void main", "hlsl": "[numthreads("}
SPIRV_CROSS = {"msl": ["--msl-version", "20200"], "hlsl": ["--shader-model", "60"]}


def shaders_of(**flags):
    """Neither system has cooperative matrices. No driver need compile these."""
    plans = []
    for model, feeds, precision in cases():
        with open_session(model, precision=precision, **flags) as session:
            engine = session._context.engine
            engine.target.capabilities = replace(engine.target.capabilities, matrix=None)
            engine.load = lambda plan: plans.append(plan) or Mock()
            session.warmup(feeds)
    return {step.shader.key: step.shader for p in plans for step in p.steps}


@pytest.fixture(scope="module")
def plain():
    return shaders_of(disable="subgroups")


@pytest.fixture(scope="module")
def with_subgroups():
    shaders = shaders_of()
    assert any(shader.subgroup for shader in shaders.values())
    return shaders


def crossed(module, language, folder):
    assert shutil.which("spirv-cross"), "it is not on the path; scripts/dev.py installs it"
    (folder / "shader.spv").write_bytes(module)
    command = ["spirv-cross", folder / "shader.spv", f"--{language}", *SPIRV_CROSS[language]]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def all_cross(shaders, language, folder):
    assert len(shaders) > 20
    for key, shader in shaders.items():
        result = crossed(spirv.write(shader, spirv.Dialect(True, True)), language, folder)
        assert (result.returncode, result.stderr) == (0, ""), key
        assert ENTRY[language] in result.stdout, key
        assert "unimplemented op" not in result.stdout, key  # which is only a comment to it


def test_spirv_converts_to_msl(plain, with_subgroups, tmp_path):
    all_cross(plain | with_subgroups, "msl", tmp_path)


def test_spirv_converts_to_hlsl(plain, tmp_path):
    """HLSL has no name for a subgroup's number, so shaders with subgroups are left out."""
    all_cross(plain, "hlsl", tmp_path)


@pytest.mark.models
def test_spirv_for_textures_converts_to_msl(tmp_path):
    all_cross(shaders_of(storage="texture"), "msl", tmp_path)


def test_a_bad_module_does_not_convert(plain, tmp_path):
    module = spirv.write(next(iter(plain.values())), spirv.Dialect())
    assert crossed(module[:-4], "msl", tmp_path).returncode
