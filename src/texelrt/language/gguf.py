"""Reads GGUF files. The `gguf` package's reader takes seconds over a large vocabulary."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from texelrt.errors import ModelError, UnsupportedError
from texelrt.language.checkpoint import FLOATS, Checkpoint, Weight, mapped, view
from texelrt.language.gguf_tokenizer import gguf_tokenizer

# By the format's number: the name, and a block's elements and bytes.
KINDS = {
    0: ("F32", 1, 4),
    1: ("F16", 1, 2),
    30: ("BF16", 1, 2),
    2: ("Q4_0", 32, 18),
    3: ("Q4_1", 32, 20),
    6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24),
    8: ("Q8_0", 32, 34),
    10: ("Q2_K", 256, 84),
    11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144),
    13: ("Q5_K", 256, 176),
    14: ("Q6_K", 256, 210),
    20: ("IQ4_NL", 32, 18),
    23: ("IQ4_XS", 256, 136),
}
_OTHER_KINDS = {
    **{16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 21: "IQ3_S", 22: "IQ2_S"},
    **{29: "IQ1_M", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4"},
}
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
_SETTINGS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "expert_count": "num_local_experts",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.causal": "is_causal",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "rope.dimension_count": "rotary_dim",
}
_SCALING = {
    "rope.scale_linear": "factor",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.attn_factor": "gain",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}


def read_gguf(name: str, locate: Callable[[str], Path]) -> Checkpoint:
    """`name` may be that of any part of a split file."""
    split = _PART.search(name)
    count = int(split[2]) if split else 1
    names = (_PART.sub(f"-{at + 1:05}-of-{count:05}.gguf", name) for at in range(max(count, 1)))
    parts = [_File(locate(each)) for each in names]
    metadata = parts[0].metadata
    weights = {key: weight for part in parts for key, weight in part.weights.items()}
    if (wanted := metadata.get("split.tensors.count", len(weights))) != len(weights):
        raise ModelError(
            f"{name!r} is one of {metadata.get('split.count')} parts with {wanted} weights in all, "
            f"but {len(weights)} were found; keep the parts together, under their own names"
        )
    return Checkpoint(True, _settings(metadata, weights), weights, lambda: gguf_tokenizer(metadata))


def _settings(metadata: dict[str, Any], weights: dict[str, Weight]) -> dict[str, Any]:
    family = metadata.get("general.architecture")

    def renamed(names: dict[str, str]) -> dict[str, Any]:
        found = ((new, metadata.get(f"{family}.{old}")) for old, new in names.items())
        return {name: value for name, value in found if value is not None}

    scaling = {"rope_type": "linear", **renamed(_SCALING)}
    for name, key in (
        ("rope_freqs", "divisors"),
        ("rope_factors_long", "long_factor"),
        ("rope_factors_short", "short_factor"),
    ):
        if weight := weights.pop(f"{name}.weight", None):
            scaling[key] = weight.data
    if "long_factor" in scaling:
        scaling |= {"rope_type": "longrope", "attention_factor": 1.0}  # it is in the gain
    elif scaling["rope_type"] == "none" or not scaling.get("factor"):
        scaling["rope_type"] = "default"
    return {"model_type": family, "rope_scaling": scaling, **renamed(_SETTINGS)}


class _File:
    def __init__(self, path: Path) -> None:
        self._path, self._bytes, self._at = path, mapped(path), 4
        if self._bytes[:4] != b"GGUF":
            raise ModelError(
                f"{str(path)!r} is not a GGUF file; give one, or a folder of safetensors"
            )
        try:
            if (version := self._number("I")) not in (2, 3):
                raise UnsupportedError(
                    f"{str(path)!r} has version {version} of GGUF; those that can be read are "
                    "2 and 3, in little-endian order"
                )
            weights, keys = self._count(24), self._count(13)
            self.metadata = {self._text(): self._value(self._number("I")) for _ in range(keys)}
            entries = [self._entry() for _ in range(weights)]
        except (struct.error, OverflowError):
            raise self._damaged("its header goes on past its end") from None
        alignment = self.metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1 or alignment & (alignment - 1):
            raise self._damaged(f"its alignment is {alignment!r}")
        self.weights = self._weights(entries, math.ceil(self._at / alignment) * alignment)

    def _weights(self, entries: list[tuple[Any, ...]], start: int) -> dict[str, Weight]:
        weights: dict[str, Weight] = {}
        end = 0
        for offset, name, shape, number in sorted(entries):
            if number not in KINDS:
                raise UnsupportedError(
                    f"the weight {name!r} has the type {_OTHER_KINDS.get(number, number)}; those "
                    f"that run are {', '.join(kind for kind, *_ in KINDS.values())}"
                )
            kind, elements, size = KINDS[number]
            if not shape or shape[-1] % elements:
                raise self._damaged(f"{name!r} has the shape {shape}, and blocks of {elements}")
            if offset < end or name in weights:
                raise self._damaged(f"{name!r} repeats another weight, or starts before {end:,}")
            stored = shape if kind in FLOATS else (*shape[:-1], shape[-1] // elements * size)
            dtype = FLOATS.get(kind, np.dtype(np.uint8))
            data = view(self._bytes, self._path, name, start + offset, stored, dtype)
            weights[name], end = Weight(kind, shape, data), offset + data.nbytes
        return weights

    def _damaged(self, how: str) -> ModelError:
        return ModelError(
            f"{str(self._path)!r} ({len(self._bytes):,} bytes) is cut off or damaged: {how}; "
            "download it again"
        )

    def _number(self, code: str) -> Any:
        (value,) = struct.unpack_from(f"<{code}", self._bytes, self._at)
        self._at += struct.calcsize(f"<{code}")
        return value

    def _count(self, least_bytes: int, code: str = "Q") -> int:
        """Of things that each take so many bytes, which must fit in the rest of the file."""
        count: int = self._number(code)
        if count * least_bytes > len(self._bytes) - self._at:
            raise self._damaged(f"it promises {count:,} items at byte {self._at:,}")
        return count

    def _strings(self, count: int) -> list[str]:
        data, at, length_at, found = self._bytes, self._at, struct.Struct("<Q").unpack_from, []
        for _ in range(count):
            start = at + 8
            at = start + length_at(data, at)[0]
            found.append(data[start:at].decode("utf-8", "surrogateescape"))
        self._at = at
        return found

    def _text(self) -> str:
        length = self._count(1)
        self._at += length
        return self._bytes[self._at - length : self._at].decode("utf-8", "replace")

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._text()
        if kind in _NUMBERS:
            return self._number(_NUMBERS[kind])
        item = self._number("I") if kind == _ARRAY else kind
        if item == _STRING:
            return self._strings(self._count(8))
        if item not in _NUMBERS:
            raise self._damaged(f"it has a value of type {item} at byte {self._at:,}")
        dtype = np.dtype(f"<{_NUMBERS[item]}")
        values = np.ndarray(self._count(dtype.itemsize), dtype, self._bytes, self._at)
        self._at += values.nbytes
        return values

    def _entry(self) -> tuple[int, str, tuple[int, ...], int]:
        name, rank = self._text(), self._number("I")
        if rank > 4:
            raise self._damaged(f"{name!r} has rank {rank:,}")
        shape = tuple(self._number("Q") for _ in range(rank))[::-1]
        kind = self._number("I")
        return self._number("Q"), name, shape, kind
