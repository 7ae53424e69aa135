"""The workloads, their inputs, and how an answer is judged."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Feeds = dict[str, Array]
Run = Callable[[Feeds], Array]

DTYPES = {"f32": np.float32, "f16": np.float16}
ERROR_LIMITS = {"f32": 1e-4, "f16": 1e-2}
IMAGE_SIZE = 224
VOCABULARY = 30522
TIMESTEPS = 1000

_IMAGE = {"image": ("batch", 3, IMAGE_SIZE, IMAGE_SIZE)}
_SENTENCES = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), ("batch", "length"))
_LATENTS = {"latents": ("batch", 4, "height", "width")}
# The shape of each network's inputs, as its ONNX file declares them.
INPUTS: dict[str, Mapping[str, tuple[str | int, ...]]] = {
    **dict.fromkeys(("mobilenetv2", "resnet50", "vit", "convnext"), _IMAGE),
    **dict.fromkeys(("minilm", "bert"), _SENTENCES),
    "whisper": {"spectrum": ("batch", 80, 3000)},
    "llama": {"tokens": ("batch", "length")},
    "unet": {**_LATENTS, "timestep": ("batch",), "text": ("batch", 77, 768)},
    "vae": _LATENTS,
    "lstm": {"frames": ("batch", "length", 512)},
}


@dataclass(frozen=True)
class Workload:
    name: str
    network: str
    batch: int
    length: int | None = None
    side: int | None = None

    @property
    def dims(self) -> dict[str, int]:
        """The value of each symbolic size in the network's ONNX file."""
        dims = {"batch": self.batch, "length": self.length, "height": self.side, "width": self.side}
        return {name: size for name, size in dims.items() if size}

    @property
    def inputs(self) -> Mapping[str, tuple[str | int, ...]]:
        return INPUTS[self.network]

    def small(self) -> "Workload":
        return replace(self, batch=1, length=self.length and 16, side=self.side and 8)

    def feeds(self, precision: str = "f32", seed: int = 1) -> Feeds:
        """Seeded inputs for the ONNX file of that precision. Every sentence has some padding."""
        rng = np.random.default_rng(seed)
        if self.inputs is _IMAGE:
            return {"image": images(rng, self.batch).astype(DTYPES[precision])}
        if self.inputs is _SENTENCES:
            length = self.dims["length"]
            lengths = rng.integers(length // 2, length, self.batch)
            return pad([rng.integers(1, VOCABULARY, n) for n in lengths], length)
        feeds = {}
        for name, axes in self.inputs.items():
            shape = [self.dims[axis] if isinstance(axis, str) else axis for axis in axes]
            if limit := {"tokens": VOCABULARY, "timestep": TIMESTEPS}.get(name):
                feeds[name] = rng.integers(0, limit, shape)
            else:
                feeds[name] = rng.standard_normal(shape, np.float32).astype(DTYPES[precision])
        return feeds

    def model_path(self, folder: Path, precision: str = "f32") -> Path:
        return folder / f"{self.network}-{precision}.onnx"

    def torch_path(self, folder: Path) -> Path:
        return folder / f"{self.network}.pt"

    def reference_path(self, folder: Path) -> Path:
        return folder / f"{self.name}.npy"

    def reference(self, folder: Path) -> Array:
        """What onnxruntime's CPU makes of the f32 file and `feeds()`."""
        return np.asarray(np.load(self.reference_path(folder)))


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("mobilenetv2-b1", "mobilenetv2", 1),
        Workload("resnet50-b1", "resnet50", 1),
        Workload("resnet50-b32", "resnet50", 32),
        Workload("vit-b8", "vit", 8),
        Workload("minilm-1x16", "minilm", 1, 16),
        Workload("minilm-30x128", "minilm", 30, 128),
        Workload("convnext-b8", "convnext", 8),
        Workload("bert-8x512", "bert", 8, 512),
        Workload("whisper-encoder", "whisper", 1),
        Workload("llama-2048", "llama", 1, 2048),
        Workload("unet-b2", "unet", 2, side=64),
        Workload("vae-512", "vae", 1, side=64),
        Workload("lstm-8x200", "lstm", 8, 200),
    )
}
# Those that suit a small GPU, or ten times their batch.
LIGHT = list(WORKLOADS)[:6]
# Their time is latency, so they stay out of the means.
RECURRENT = ["lstm-8x200"]


def images(rng: np.random.Generator, count: int) -> Array:
    """Noise at several scales: white noise alone looks the same in every image once pooled."""
    total = np.zeros((count, 3, IMAGE_SIZE, IMAGE_SIZE), np.float32)
    for block in (1, 4, 16, 56, IMAGE_SIZE):
        side = IMAGE_SIZE // block
        noise = 0.45 * rng.standard_normal((count, 3, side, side), np.float32)
        total += noise.repeat(block, axis=2).repeat(block, axis=3)
    return total


def pad(sentences: Sequence[Array], length: int) -> Feeds:
    """MiniLM's inputs for sentences of non-zero token ids."""
    ids = np.zeros((len(sentences), length), np.int64)
    for row, sentence in zip(ids, sentences, strict=True):
        row[: len(sentence)] = sentence
    return {
        "input_ids": ids,
        "attention_mask": (ids != 0).astype(np.int64),
        "token_type_ids": np.zeros_like(ids),
    }


def relative_error(actual: Array, expected: Array) -> float:
    """Relative L2 error. A wrong shape or a NaN is infinitely wrong, so that it fails any limit."""
    if actual.shape != expected.shape or not np.isfinite(actual).all():
        return float("inf")
    exact = expected.astype(np.float64)
    return float(np.linalg.norm(actual - exact) / np.linalg.norm(exact))
