"""Packages whose requirements clash with ours, or with each other's, get a venv of their own."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROGRAMS = Path(__file__).parent / "programs"
TORCH = "torch==2.13.0"
# The extra of ours, and the versions that the manual names.
REQUIREMENTS = {
    "light": (
        "hub",
        *("ddddocr==1.6.1", "fastembed==0.10.0", "onnx-asr[cpu]==0.12.0", "piper-tts==1.8.0"),
        *("scikit-learn==1.9.1", "skl2onnx==1.20.0"),
    ),
    "optimum": ("hub", TORCH, "optimum-onnx[onnxruntime]==0.1.0", "sentence-transformers==5.7.0"),
    "torch": (
        "torch",
        *(TORCH, "diffusers==0.43.0", "sentence-transformers==6.3.0", "transformers==5.27.1"),
    ),
}


def environment(config, name):
    """Its folder of commands. It is kept in pytest's cache, so it is built once."""
    folder = config.cache.mkdir("environments") / name
    commands = folder / ("Scripts" if os.name == "nt" else "bin")
    extra, *packages = REQUIREMENTS[name]
    wanted = ["--editable", f"{ROOT}[{extra}]", *packages]
    stamp = folder / "requirements.stamp"
    if not (stamp.exists() and stamp.read_text() == str(wanted)):
        if not commands.exists():
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        install = [commands / "python", "-m", "pip", "install", "--quiet", "--no-compile"]
        subprocess.run([*install, *wanted], check=True)
        stamp.write_text(str(wanted))
    return commands


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr[-6000:]
    return result
