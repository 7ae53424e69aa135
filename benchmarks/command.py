"""What the commands share: their options, and the record of where they ran."""

import argparse
import json
import platform
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.build import CORES
from benchmarks.isolation import Failure, measure_each

JOBS = min(CORES * 3 // 2, 24)
PACKAGES = [
    "texelrt",
    "numpy",
    "onnx",
    "vulkan",
    "wgpu",
    "onnxruntime",
    "onnxruntime-ep-webgpu",
    "ncnn",
    "pnnx",
    "torch",
    "transformers",
]


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = result.add_argument
    models = Path(__file__).parents[1] / "build" / "benchmark-models"
    add("--models", type=Path, default=models, metavar="DIR", help="where built models are kept")
    add("--json", type=Path, metavar="FILE", help="also write results, hardware and versions here")
    add("--timeout", type=float, default=120, help="seconds for each set-up and each measurement")
    return result


def write_json(path: Path | None, results: Any) -> None:
    if path is None:
        return
    (devices,) = measure_each([_devices], 1, 30)
    record = {
        "command": sys.orig_argv[1:],
        "devices": devices.reason if isinstance(devices, Failure) else devices,
        "platform": platform.platform(),
        "cores": CORES,
        "versions": {"python": platform.python_version(), **_versions()},
        "results": results,
    }
    # JSON has no infinity, which is the error of a failed run: write null.
    plain = json.loads(json.dumps(record), parse_constant=lambda _: None)
    path.write_text(json.dumps(plain, indent=1))


def _devices() -> Iterator[list[str] | None]:
    import texelrt

    yield None
    yield [repr(device) for device in texelrt.devices()]


def _versions() -> dict[str, str]:
    versions = {}
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
