"""Installed outside the checkout, the package runs a model."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.graph_tools import normal, parse

ROOT = Path(__file__).parents[2]
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet")
# The dependencies and the build tool are this environment's, so that nothing is downloaded.
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")


def call(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def files_of(top):
    return {path.relative_to(top) for path in (top / "texelrt").rglob("*")}


@pytest.fixture
def repository(tmp_path):
    """The package's files in a new repository, so that what git ignores is left out."""
    folder = tmp_path / "repository"
    shutil.copytree(ROOT / "src", folder / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    git = ("git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false")
    for command in (["init"], ["add", "."], ["commit", "-m", "all"], ["clean", "-dfx"]):
        call(*git, *command, cwd=folder, env=env)
    return folder


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_runs_a_model(way, repository, tmp_path):
    source, site = f"git+{repository.as_uri()}", tmp_path / "site"
    if way == "wheel":
        call(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, repository)
        (source,) = tmp_path.glob("texelrt-*-py3-none-any.whl")
    call(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, source)
    model = parse("g (float[n, 3] x) => (float[n, 4] y) { y = MatMul (x, w) }", w=normal(3, 4))
    onnx.save(model, tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", normal(5, 3))
    outside = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    assert files_of(site) == files_of(repository / "src")
    where = call(sys.executable, "-c", "import texelrt; print(texelrt.__file__)", **outside)
    assert Path(where.strip()).is_relative_to(site)
    run = ("run", "model.onnx", "-i", "x.npy", "-o", "y.npy", "--backend", "vulkan", "--strict")
    call(shutil.which("texelrt", path=site / "bin"), *run, **outside)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), normal(5, 3) @ normal(3, 4), atol=1e-5)
