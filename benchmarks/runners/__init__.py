"""What can be measured. Each runtime has a module whose `load` gives a NumPy-to-NumPy function."""

import ctypes
import json
import re
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from benchmarks.workloads import Workload

Setting = dict[str, Any]


@dataclass(frozen=True)
class Runner:
    name: str
    module: str
    # Keywords for the module's `load`. Each is tried, and the fastest that is right counts.
    settings: tuple[Setting, ...]
    packages: tuple[str, ...] = ()

    @property
    def ours(self) -> bool:
        return self.module == "texelrt"

    @property
    def portable_peer(self) -> bool:
        return self.module in ("onnxruntime", "ncnn")

    def installed(self) -> bool:
        if self.module == "pytorch":
            return has_cuda_driver()
        return all(find_spec(package) for package in self.packages)

    def settings_for(self, workload: Workload, precision: str) -> tuple[Setting, ...]:
        if self.module == "ncnn":
            # ncnn takes one image at a time, and has a choice of sums only in f16.
            if workload.batch > 1 or "image" not in workload.inputs:
                return ()
            return self.settings if precision == "f16" else ({},)
        return tuple(setting for setting in self.settings if setting.get("file") != precision)


RUNNERS = {
    runner.name: runner
    for runner in (
        Runner("texelrt", "texelrt", ({},)),
        Runner("texelrt-f32file", "texelrt", ({"file": "f32"},)),
        Runner("texelrt-webgpu", "texelrt", ({"backend": "webgpu"},)),
        Runner("texelrt-gl", "texelrt", ({"backend": "gl"},)),
        Runner(
            "ort-webgpu",
            "onnxruntime",
            ({"capture": False}, {"capture": True}),
            ("onnxruntime_ep_webgpu",),
        ),
        Runner("ncnn", "ncnn", ({"half_sums": True}, {"half_sums": False}), ("ncnn", "pnnx")),
        Runner("torch-eager", "pytorch", ({"graph": False},)),
        Runner("torch-graph", "pytorch", ({"graph": True},)),
        Runner("torch-compile", "pytorch", ({"graph": True, "compiled": True},)),
    )
}


def has_cuda_driver() -> bool:
    """Ask the loader, since importing PyTorch to ask it takes seconds."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def variant(text: str) -> Runner:
    """A texelrt runner from `name:keyword=value,...`."""
    name, _, assignments = text.partition(":")
    # A comma that starts no new assignment is part of a value, as in disable=f16,int64.
    pairs = [piece.split("=", 1) for piece in re.split(r",(?=\w+=)", assignments)]
    if not name or name in RUNNERS:
        raise ValueError(f"{text!r} needs a name of its own before the colon")
    return Runner(name, "texelrt", ({key: _value(value) for key, value in pairs},))


def _value(text: str) -> Any:
    try:
        return json.loads(text.lower())
    except ValueError:
        return text
