"""What a model's files hold, whatever their format."""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from texelrt import limits
from texelrt.errors import ModelError
from texelrt.graph.files import check_not_pointer
from texelrt.language.tokenizer import Tokenizer
from texelrt.primitives.types import Array, DType
from texelrt.runtime.mapping import MappedFile

FLOATS: dict[str, DType] = {
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
}


@dataclass(frozen=True)
class Weight:
    """A view of the mapped file: floats of this shape, or for each row the bytes of its blocks."""

    kind: str  # by GGUF's name
    shape: tuple[int, ...]
    data: Array


@dataclass
class Checkpoint:
    is_gguf: bool
    settings: dict[str, Any]  # by the names that transformers' config.json has
    weights: dict[str, Weight]
    tokenizer: Callable[[], Tokenizer | None]


def mapped(path: Path) -> mmap.mmap:
    try:
        with path.open("rb") as file:
            check_not_pointer(file.read(64), repr(str(path)))
            if not os.fstat(file.fileno()).st_size:
                raise ModelError(f"{str(path)!r} is empty")
            return MappedFile.of(file)
    except OSError as error:
        raise ModelError(f"cannot read {str(path)!r}: {error.strerror}") from None


def view(
    file: mmap.mmap, path: Path, name: str, start: int, shape: tuple[int, ...], dtype: DType
) -> Array:
    limits.check_shape(f"the weight {name!r}", shape)
    end = start + int(np.prod(shape, dtype=np.int64)) * dtype.itemsize
    if end > len(file):
        raise ModelError(
            f"{str(path)!r} is cut off or damaged: it has {len(file):,} bytes, but its weight "
            f"{name!r} ends at {end:,}; download it again"
        )
    return np.ndarray(shape, dtype, file, start)
