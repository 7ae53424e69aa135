"""texelrt, always strict, so that no time is won or lost on the host."""

import tempfile
from pathlib import Path
from typing import Any

from benchmarks.workloads import Array, Feeds, Workload
from texelrt import InferenceSession

COUNTERS = ("dispatches", "shaders_compiled", "plans_built", "recordings", "device_bytes")


class Session:
    def __init__(
        self, model: Path | bytes, precision: str, tries: int = 0, **settings: Any
    ) -> None:
        self.tries = tries
        if tries:  # what it learns must not reach the untuned runners
            self.cache = tempfile.TemporaryDirectory()
            settings["cache_dir"] = self.cache.name
        self.session = InferenceSession(
            model, precision=precision, strict=True, **{"backend": "vulkan", **settings}
        )

    def __call__(self, feeds: Feeds) -> Array:
        output: Array = self.session.run(None, feeds)[0]
        return output

    def with_device_to_itself(self, feeds: Feeds) -> None:
        if self.tries:
            self.session.tune(feeds, self.tries)

    def counters(self) -> dict[str, int]:
        return {name: int(getattr(self.session.stats, name)) for name in COUNTERS}


def load(
    workload: Workload, folder: Path, precision: str, file: str | None = None, **settings: Any
) -> Session:
    """`file` picks the ONNX file of another precision; the rest goes to the session."""
    session = Session(workload.model_path(folder, file or precision), precision, **settings)
    # Compiles every candidate now, beside the other runners. Its timings are thrown away later.
    session.with_device_to_itself(workload.feeds(file or precision))
    return session
