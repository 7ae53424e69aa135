"""A graph's identity by content, and its plans' constants as references into it."""

from __future__ import annotations

import bisect
import hashlib
import io
import os
import pickle
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from texelrt.backends import workers
from texelrt.primitives.types import Array
from texelrt.runtime.mapping import place_in_file

_PIECE_BYTES = 2**22  # that one thread hashes at a time
_MOST_THREADS = 8


class _Describer(pickle.Pickler):
    """Its output is only hashed, never read back. Arrays are set aside, not copied into it."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 5)
        self.fast = True  # or the bytes would depend on which equal strings are one object
        self.arrays: list[Array] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            if value.dtype == object:
                return list, ((value.shape, value.tolist()),)
            # A transpose is known by its memory, which hashing then need not copy.
            self.arrays.append(value.T if value.flags.f_contiguous else value)
            return list, ((value.dtype.str, value.dtype.name, value.shape, value.strides),)
        return (list, ((value.str, value.name),)) if isinstance(value, np.dtype) else NotImplemented


class GraphContents:
    """The arrays in a graph, in an order that every process finds."""

    def __init__(self, graph: object) -> None:
        describer = _Describer(text := io.BytesIO())
        describer.dump(graph)
        self._arrays, places = describer.arrays, list(map(place_in_file, describer.arrays))
        self._text = text.getvalue() + repr(places).encode()
        self._hashed = [x for x, place in zip(self._arrays, places, strict=True) if not place]
        self.bytes = sum(array.nbytes for array in self._hashed)  # that `digest` reads
        self._spans = sorted(
            (*byte_bounds(array), at)
            for at, array in enumerate(self._arrays)
            if array.flags.c_contiguous and array.size
        )

    def digest(self) -> str:
        """Of every value too: a plan holds small constants, and what was folded from large ones."""
        pieces = [
            data[start : start + _PIECE_BYTES]
            for data in map(bytes_of, self._hashed)
            for start in range(0, data.size, _PIECE_BYTES)
        ]
        digests = [b""] * len(pieces)

        def hash_piece(at: int) -> None:
            digests[at] = hashlib.sha256(pieces[at].data).digest()

        threads = min(_MOST_THREADS, os.cpu_count() or 1, 1 + self.bytes // _PIECE_BYTES)
        workers.share(hash_piece, range(len(pieces)), threads)
        return hashlib.sha256(self._text + b"".join(digests)).hexdigest()

    def find(self, view: Array) -> tuple[int, int] | None:
        """The array whose memory holds this view, and the offset of the view's first element."""
        low, high = byte_bounds(view)
        before = bisect.bisect(self._spans, low, key=lambda span: span[0])
        if not before or high > self._spans[before - 1][1]:
            return None
        start, _, at = self._spans[before - 1]
        return at, view.__array_interface__["data"][0] - start

    def memory(self, at: int) -> Array:
        return bytes_of(self._arrays[at])


def bytes_of(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
