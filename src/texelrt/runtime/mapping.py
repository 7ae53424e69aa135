"""Files of weights that are mapped into memory, and known without being read."""

from __future__ import annotations

import mmap
import os
from typing import BinaryIO

import numpy as np

from texelrt.primitives.types import Array


class MappedFile(mmap.mmap):
    version: str  # changes whenever the file is written or replaced

    @classmethod
    def of(cls, file: BinaryIO) -> MappedFile:
        mapped, facts = cls(file.fileno(), 0, access=mmap.ACCESS_READ), os.fstat(file.fileno())
        times = facts.st_mtime_ns, facts.st_ctime_ns
        mapped.version = ascii((os.path.realpath(file.name), facts.st_ino, facts.st_size, *times))
        return mapped


def place_in_file(array: Array) -> str | None:
    """Where the array's first element is, if that is in a mapped file."""
    whole: object = array
    while isinstance(whole, np.ndarray):
        whole = whole.base
    if not isinstance(whole, MappedFile):
        return None
    return f"{whole.version} {array.ctypes.data - np.frombuffer(whole, np.uint8).ctypes.data}"
