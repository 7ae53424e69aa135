import os
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import texelrt
from texelrt.cli import app


def test_help_loads_no_driver_and_no_onnx():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "texelrt", "--help"],
        env={**os.environ, "PYTHONPATH": str(Path(texelrt.__file__).parent.parent)},
        capture_output=True,
        text=True,
        check=True,
    )
    loaded = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "bench" in result.stdout and "texelrt.cli" in loaded
    assert not loaded & {"numpy", "onnx", "torch", "vulkan", "wgpu", "zengl"}


@pytest.mark.parametrize("name", sorted(typer.main.get_group(app).commands))
def test_each_command_shows_its_help(cli, name):
    """Help is Rich's markup, in which some square brackets are an error."""
    result = cli(name, "--help")
    assert result.status == 0 and "Usage:" in result.out


def test_version(cli):
    assert cli("--version").out == f"texelrt {texelrt.__version__}\n"


def test_flags_lists_defaults_and_what_is_set(cli, monkeypatch):
    monkeypatch.setenv("TEXELRT_PACK", "0")
    lines = cli("flags", "--flag", "disable=int64,f16").out.splitlines()
    defaults = dict(line.split()[:2] for line in lines if line)
    assert defaults.keys() >= vars(texelrt.flags.Flags()).keys()
    assert defaults["pack"] == "true"
    assert {"Set now: pack=false", "Set now: disable=f16,int64"} <= set(lines)


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["flags", "--flag", "[/b]\n=1"], "no flag '[/b]'"),
        (["run", "m.onnx", "--flag", "pak=1"], "did you mean 'pack'"),
        (["bench", "m.onnx", "--flag", "pack"], "NAME=VALUE"),
        (["bench", "m.onnx", "--depth", "9"], "--depth is for a .gguf file"),
        (["bench", "m.gguf", "--dim", "n=9"], "are for an ONNX model"),
        (["run", "m.onnx", "-o", "y.txt"], ".npz, .npy or .json"),
        (["run", "m.onnx", "-o", "nowhere/y.npz"], "folder does not exist"),
    ],
)
def test_an_error_is_one_line(cli, arguments, cause):
    result = cli(*arguments)
    assert (result.status, result.out) == (1, "")
    assert result.err.startswith("error: ") and result.err.count("\n") == 1 and cause in result.err


def test_the_demo_names_what_it_lacks(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert "pip install huggingface_hub tokenizers" in cli("demo").err
