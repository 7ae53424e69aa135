"""Finding drivers on each system, and doing without the back ends that are broken."""

import os
import subprocess
import sys
import tomllib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement
from support.gpu_tools import assert_close, floats
from support.graph_tools import parse

import texelrt
from texelrt import backends
from texelrt.backends import gl, vulkan
from texelrt.backends.gl import api as gl_api
from texelrt.backends.gl.renderers import kind_of
from texelrt.backends.vulkan import loaders
from texelrt.backends.webgpu import api as webgpu_api

NEGATE = parse("g (float[n] x) => (float[n] y) { y = Neg (x) }")


def test_a_plain_install_brings_wgpu_on_macos_alone():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (plain,) = (r for r in map(Requirement, project["dependencies"]) if r.name == "wgpu")
    systems = ["darwin", "linux", "win32"]
    assert [s for s in systems if plain.marker.evaluate({"sys_platform": s})] == ["darwin"]
    for wanted in (plain, Requirement(*project["optional-dependencies"]["webgpu"])):
        versions = ["0.31.1", f"{webgpu_api._VERSION}.4", "0.99.0"]
        assert list(wanted.specifier.filter(versions)) == versions[1:2]


def test_macos_tries_loaders_and_then_moltenvk(monkeypatch, tmp_path):
    files = [
        "sdk/lib/libvulkan.1.dylib",
        "brew/libvulkan.1.dylib",
        "brew/libMoltenVK.dylib",
        "VulkanSDK/1.4.321.0/macOS/lib/libMoltenVK.dylib",
        "VulkanSDK/1.3.296.0/macOS/lib/libMoltenVK.dylib",
    ]
    paths = [tmp_path / name for name in files]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    monkeypatch.setattr(loaders, "_MAC_FOLDERS", [tmp_path / "brew", tmp_path / "absent"])
    monkeypatch.setenv("VULKAN_SDK", str(tmp_path / "sdk"))
    for home in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(home, str(tmp_path))
    wanted = ["libvulkan.1.dylib", *map(str, paths), "libMoltenVK.dylib"]
    assert loaders.libraries("darwin") == wanted


@pytest.mark.parametrize(
    ("platform", "advice"), [("win32", "vulkan"), ("darwin", "webgpu"), ("linux", "libegl1")]
)
def test_the_advice_for_a_missing_egl_suits_the_system(monkeypatch, platform, advice):
    def missing(name):
        raise OSError(name)

    monkeypatch.setattr(gl_api, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(gl_api, "ffi", SimpleNamespace(dlopen=missing))
    with pytest.raises(texelrt.DeviceError, match=advice) as error:
        gl_api.Api()
    assert ("Debian" in str(error.value)) == (platform == "linux")


RENDERERS = {
    "discrete": [
        "NVIDIA GeForce RTX 3060 Laptop GPU/PCIe/SSE2",
        "NV137",
        "AMD Radeon RX 6600M (radeonsi, navi23, LLVM 17.0.6, DRM 3.57)",
        "AMD Radeon RX Vega 56 (vega10, LLVM 15.0.6)",
        "Mesa Intel(R) Arc(tm) A770 Graphics (DG2)",
        "ANGLE (NVIDIA, NVIDIA GeForce GTX 1650 Direct3D11 vs_5_0 ps_5_0, D3D11)",
    ],
    "integrated": [
        "Mesa Intel(R) Xe Graphics (TGL GT2)",
        "Mesa Intel(R) Arc(tm) Graphics (MTL)",
        "AMD Radeon Graphics (radeonsi, renoir, LLVM 15.0.7, DRM 3.49)",
        "AMD Radeon 780M (radeonsi, gfx1103_r1)",
        "AMD Radeon Vega 8 (raven)",
        "NVIDIA Tegra Orin (nvgpu)/integrated",
        "Mali-G610 (Panfrost)",
        "V3D 7.1",
    ],
    "software": ["llvmpipe (LLVM 15.0.6, 256 bits)"],
    "other": ["virgl"],
}


@pytest.mark.parametrize("kind", RENDERERS)
def test_a_gl_device_gets_its_kind_from_its_name(kind):
    assert [name for name in RENDERERS[kind] if kind_of(name) != kind] == []


def test_gl_prefers_a_discrete_gpu(monkeypatch):
    real, names = gl.devices()[0], [RENDERERS[kind][0] for kind in ("integrated", "discrete")]
    found = [replace(real, index=at, name=n, kind=kind_of(n)) for at, n in enumerate(names)]
    monkeypatch.setattr(gl, "devices", lambda: found)
    assert backends.choose_device("gl", None) is found[1]


@pytest.mark.parametrize(
    ("package", "source", "line"),
    [
        ("wgpu", "__version__ = '0.31.1'", "webgpu: wgpu is 0.31.1, but must be 0.33"),
        ("wgpu", "raise OSError('bad ELF header')", "webgpu: it failed to load: OSError: bad ELF"),
        ("vulkan", "", "vulkan: the Python package vulkan is missing"),
    ],
)
def test_a_broken_back_end_is_a_line_and_auto_goes_on(tmp_path, package, source, line):
    (tmp_path / package).mkdir()
    (tmp_path / package / "__init__.py").write_text(source)
    code = (
        "from texelrt import backends; from texelrt.cli.devices import devices; devices(); "
        "print('chose', backends.choose_device('auto', None).backend)"
    )
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert any(said.startswith(line) for said in done.stdout.splitlines()), done.stdout
    assert done.stdout.split()[-1] == ("vulkan" if package == "wgpu" else "webgpu")


def test_auto_passes_over_a_device_that_will_not_open(monkeypatch):
    def refuse(device):
        raise texelrt.DeviceError("the driver failed to start")

    monkeypatch.setattr(vulkan, "start", refuse)
    with pytest.warns(UserWarning, match="left out on vulkan: the driver failed to start"):
        session = texelrt.InferenceSession(NEGATE, strict=True)
    assert session.device.backend == "webgpu"
    assert_close(session.run(None, {"x": floats(9)})[0], -floats(9))
