"""Windows' Python and wheels run MiniLM under Wine, which passes Vulkan on to the system's driver.

It installs Wine with apt-get, and conda-forge's Python for Windows with micromamba.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnx
import platformdirs
import pytest
from huggingface_hub import hf_hub_download
from models.test_pretrained import MINILM, sentences
from support import language_tools
from support.gpu_tools import relative_error

from scripts.dev import apt_install

pytestmark = pytest.mark.models

ROOT, PYTHON = Path(__file__).parents[2], "3.11"
PROGRAM = """
import json, os, sys
import numpy as np
import texelrt
from texelrt.backends import survey

feeds = dict(np.load("feeds.npz"))
with texelrt.InferenceSession("model.onnx", sys.argv[1], strict=True, cache_dir="cache") as session:
    np.save("y.npy", session.run(None, feeds)[0])
os.remove("weights.bin")  # which Windows refuses while it is mapped
with open("said.json", "w") as file:
    json.dump({"platform": sys.platform, "gl": survey()["gl"]}, file)
"""


def call(*command, **options):
    """Python under Wine starts only if its standard streams are pipes."""
    done = subprocess.run(command, input=b"", capture_output=True, timeout=900, **options)
    assert done.returncode == 0, (done.stdout + done.stderr).decode(errors="replace")


def requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    # pip judges markers by the system that it runs on, so what typer needs on Windows is named.
    return [*project["dependencies"], *project["optional-dependencies"]["webgpu"], "colorama"]


def add_random_numbers(folder):
    """wgpu imports one function that Wine 8 lacks. This library forwards it to its older name."""
    if not shutil.which("ld"):
        apt_install("linker", ["binutils"])
    (folder / "forward.def").write_text("EXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
    library = "--shared", "--entry=0", "-o", "bcryptprimitives.dll"
    call("ld", "-m", "i386pep", *library, "forward.def", cwd=folder)


@pytest.fixture(scope="module")
def python():
    if not all(map(shutil.which, ("wine", "xvfb-run", "xauth"))):
        apt_install("Wine", ["wine", "wine64", "xvfb", "xauth"])
    digest = hashlib.sha256(str([PYTHON, requirements()]).encode()).hexdigest()[:12]
    folder = platformdirs.user_cache_path("texelrt-tests") / f"windows-{digest}"
    if not (folder / "complete").exists():
        assert shutil.which("micromamba"), "micromamba installs Python for Windows"
        shutil.rmtree(folder, ignore_errors=True)
        conda = "--yes", "--quiet", "--override-channels", "-c", "conda-forge"
        call("micromamba", "create", *conda, "--platform=win-64", "-p", folder, f"python={PYTHON}")
        wheels = "--platform=win_amd64", f"--python-version={PYTHON}", "--only-binary=:all:"
        target = "--quiet", "--no-compile", "--upgrade", "--target", folder / "Lib/site-packages"
        call(sys.executable, "-m", "pip", "install", *wheels, *target, *requirements())
        (folder / "complete").touch()
    if not (folder / "bcryptprimitives.dll").exists():
        add_random_numbers(folder)
    return folder / "python.exe"


@pytest.mark.parametrize("backend", ["vulkan", "webgpu"])
def test_minilm_from_windows_python(python, backend, tmp_path):
    path, feeds = hf_hub_download(MINILM, "onnx/model.onnx"), next(sentences())
    external = {"save_as_external_data": True, "location": "weights.bin"}
    onnx.save(onnx.load(path), tmp_path / "model.onnx", **external)
    np.savez(tmp_path / "feeds.npz", **feeds)
    (tmp_path / "program.py").write_text(PROGRAM)
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    env |= {
        "PYTHONPATH": f"Z:{ROOT / 'src'}",
        "PYTHONPYCACHEPREFIX": f"Z:{python.parent / 'bytecode'}",
        "WINEPREFIX": str(python.parent / "wine"),
        "WINEDEBUG": "-all",
        # Or it asks to download .NET and a browser, and a crash waits in a dialog. NumPy needs
        # functions that Wine's own C runtime lacks, and Python comes with Microsoft's.
        # Wine's Direct3D 12 poses as a real GPU, and compiles no compute shader.
        "WINEDLLOVERRIDES": "mscoree,mshtml,winedbg.exe,d3d12=;ucrtbase=n,b",
    }
    call("xvfb-run", "-a", "wine", python, "program.py", backend, cwd=tmp_path, env=env)
    want = language_tools.oracle(path).run(None, feeds)[0]
    assert relative_error(np.load(tmp_path / "y.npy"), want) < 1e-4
    said = json.loads((tmp_path / "said.json").read_text())
    assert said["platform"] == "win32"
    assert "Windows has no EGL" in said["gl"]
