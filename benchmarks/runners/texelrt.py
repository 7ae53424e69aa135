"""texelrt, always strict, so that no time is won or lost on the host."""

from pathlib import Path
from typing import Any

from benchmarks.workloads import Array, Feeds, Workload
from texelrt import InferenceSession

COUNTERS = ("dispatches", "shaders_compiled", "plans_built", "recordings", "device_bytes")


class Session:
    def __init__(self, model: Path | bytes, precision: str, **settings: Any) -> None:
        self.session = InferenceSession(
            model, precision=precision, strict=True, **{"backend": "vulkan", **settings}
        )

    def __call__(self, feeds: Feeds) -> Array:
        output: Array = self.session.run(None, feeds)[0]
        return output

    def counters(self) -> dict[str, int]:
        return {name: int(getattr(self.session.stats, name)) for name in COUNTERS}


def load(
    workload: Workload, folder: Path, precision: str, file: str | None = None, **settings: Any
) -> Session:
    """`file` picks the ONNX file of another precision; the rest goes to the session."""
    return Session(workload.model_path(folder, file or precision), precision, **settings)
