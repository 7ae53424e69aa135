"""texelrt, always strict, so that no time is won or lost on the host."""

import tempfile
from collections import defaultdict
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

    def profile(self, feeds: Feeds) -> str:
        """Each kernel's time, with a row for all the dispatches that do the same work."""
        alike = defaultdict(list)
        for kernel in self.session.profile(feeds).kernels:
            alike[kernel.key, kernel.flops, kernel.bytes].append(kernel)
        times = {work: sum(k.seconds for k in kernels) for work, kernels in alike.items()}
        lines = [f"{'ms':>8} {'count':>5} {'TFLOP/s':>8} {'GB/s':>6}  kernel: its first node"]
        for work in sorted(times, key=times.__getitem__, reverse=True):
            (key, flops, size), kernels = work, alike[work]
            rate = len(kernels) / times[work] if times[work] else 0
            lines.append(
                f"{1e3 * times[work]:8.3f} {len(kernels):5} {flops * rate / 1e12:8.1f} "
                f"{size * rate / 1e9:6.0f}  {key}: {''.join(kernels[0].nodes[:1])}"
            )
        count = sum(map(len, alike.values()))
        return "\n".join([*lines, f"{1e3 * sum(times.values()):8.3f} {count:5}  in all"])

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
