"""Seeded Llama files in GGUF, and the same models in NumPy.

Each matrix draws its rows from a small pool. So a file of 8B takes seconds to write, and the
reference multiplies only by the pool. Neither runtime can tell.
"""

import functools
import zlib
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind

from benchmarks.workloads import Array

POOL = 509  # rows
EPSILON = 1e-5
# Where a block keeps its scales, as halves, and their ratio that centres its values.
SCALES = {"Q8_0": {0: 1}, "Q4_0": {0: 1}, "Q5_0": {0: 1}, "Q4_K": {0: 1, 2: 7.5}}
KINDS = ("F16", "Q8_0", "Q4_0", "Q4_K")


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    hidden: int
    heads: int
    shared_heads: int
    vocabulary: int
    tied: bool
    theta: float = 500000.0

    @property
    def head(self) -> int:
        return self.width // self.heads

    def matrices(self) -> dict[str, tuple[int, int]]:
        width, shared = self.width, self.shared_heads * self.head
        layer = {"attn_q": (width, width), "attn_k": (shared, width), "attn_v": (shared, width)}
        layer |= {"attn_output": (width, width), "ffn_down": (width, self.hidden)}
        layer |= dict.fromkeys(("ffn_gate", "ffn_up"), (self.hidden, width))
        ends = ["token_embd"] if self.tied else ["token_embd", "output"]
        return dict.fromkeys(ends, (self.vocabulary, width)) | {
            f"blk.{at}.{name}": size for at in range(self.layers) for name, size in layer.items()
        }


SHAPES = {
    "tiny": Shape(2, 256, 512, 4, 2, 1024, False),
    "135M": Shape(30, 576, 1536, 9, 3, 49152, True, 100000.0),  # SmolLM2's
    "1B": Shape(16, 2048, 8192, 32, 8, 128256, True),  # Llama 3.2's
    "8B": Shape(32, 4096, 14336, 32, 8, 128256, False),  # Llama 3.1's
}


@functools.cache
def _pool(kind: str, columns: int) -> tuple[Kind, Array, Array]:
    """Rows of unit length, as the file stores them and as floats."""
    random = np.random.default_rng(columns)
    if kind == "F16":
        halves = (random.standard_normal((POOL, columns)) * columns**-0.5).astype(np.float16)
        return Kind.F16, halves, halves.astype(np.float32)
    if columns % gguf.GGML_QUANT_SIZES[Kind[kind]][0]:
        kind = "Q5_0"  # as llama-quantize does for rows that Q4_K does not divide
    elements, size = gguf.GGML_QUANT_SIZES[Kind[kind]]
    blocks = random.integers(0, 256, (POOL, columns // elements, size), np.uint8)
    scales, rows = random.choice([-1.0, 1.0], (*blocks.shape[:2], 1)), blocks.reshape(POOL, -1)
    for _ in range(2):  # the first round finds out how large the values are
        for at, ratio in SCALES[kind].items():
            blocks[..., at : at + 2] = (scales * ratio).astype(np.float16).view(np.uint8)
        values = gguf.quants.dequantize(rows, Kind[kind])
        scales /= values.std() * columns**0.5
    return Kind[kind], rows, values


def _rows(name: str, count: int) -> Array:
    return np.random.default_rng(zlib.crc32(name.encode())).integers(0, POOL, count)


def write(path: Path, shape: Shape, kind: str) -> None:
    partial = path.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, "llama")
    writer.add_block_count(shape.layers)
    writer.add_context_length(131072)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.shared_heads)
    writer.add_layer_norm_rms_eps(EPSILON)
    writer.add_rope_freq_base(shape.theta)
    writer.add_rope_dimension_count(shape.head)
    writer.add_vocab_size(shape.vocabulary)
    writer.add_tokenizer_model("no_vocab")
    norms = [f"blk.{at}.{x}_norm" for at in range(shape.layers) for x in ("attn", "ffn")]
    scales = {name: _scale(name, shape.width) for name in [*norms, "output_norm"]}
    for name, scale in scales.items():
        writer.add_tensor_info(f"{name}.weight", scale.shape, scale.dtype, scale.nbytes)
    for name, (count, columns) in shape.matrices().items():
        stored, pool, _ = _pool(kind, columns)
        size = count, pool.shape[1]
        writer.add_tensor_info(f"{name}.weight", size, pool.dtype, count * pool[0].nbytes, stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for scale in scales.values():
        writer.write_tensor_data(scale)
    for name, (count, columns) in shape.matrices().items():
        writer.write_tensor_data(_pool(kind, columns)[1][_rows(name, count)])
    writer.close()
    partial.replace(path)


def _scale(name: str, width: int) -> Array:
    return (0.75 + _rows(name, width) / (2 * POOL)).astype(np.float32)


def reference_logits(shape: Shape, kind: str, ids: list[int], last: int) -> Array:
    """Of the `last` of the ids, from the values that the `gguf` package decodes."""
    sizes, count, group = shape.matrices(), len(ids), shape.heads // shape.shared_heads
    speeds = shape.theta ** -np.arange(0, 1, 2 / shape.head)
    turns = np.exp(1j * np.outer(np.arange(count), speeds)).astype(np.complex64)
    future = np.triu(np.full((count, count), -np.inf, np.float32), 1)

    def linear(x: Array, name: str) -> Array:
        return (x @ _pool(kind, x.shape[1])[2].T).take(_rows(name, sizes[name][0]), axis=1)

    def norm(x: Array, name: str) -> Array:
        return x / np.sqrt((x * x).mean(1, keepdims=True) + EPSILON) * _scale(name, shape.width)

    def heads(x: Array, rotate: bool) -> Array:
        x = x.reshape(count, -1, shape.head).swapaxes(0, 1)
        return (x.view(np.complex64) * turns).view(np.float32) if rotate else x

    def attend(q: Array, k: Array, v: Array) -> Array:
        scores = q @ k.T * shape.head**-0.5 + future
        weights = np.exp(scores - scores.max(1, keepdims=True))
        return weights @ v / weights.sum(1, keepdims=True)

    x = _pool(kind, shape.width)[2][_rows("token_embd", shape.vocabulary)[ids]]
    for block in (f"blk.{at}" for at in range(shape.layers)):
        h = norm(x, f"{block}.attn_norm")
        q, k, v = (heads(linear(h, f"{block}.attn_{part}"), part != "v") for part in "qkv")
        h = np.hstack([attend(q[at], k[at // group], v[at // group]) for at in range(shape.heads)])
        x = x + linear(h, f"{block}.attn_output")
        h = norm(x, f"{block}.ffn_norm")
        gate, up = linear(h, f"{block}.ffn_gate"), linear(h, f"{block}.ffn_up")
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{block}.ffn_down")
    return linear(norm(x[-last:], "output_norm"), "token_embd" if shape.tied else "output")


def shortfall(shape: Shape, kind: str, ids: list[int], count: int) -> float:
    """How far the last ids' logits are below the best, at worst, in standard deviations."""
    logits = reference_logits(shape, kind, ids[:-1], count)
    return float(((logits.max(1) - logits[np.arange(count), ids[-count:]]) / logits.std(1)).max())
