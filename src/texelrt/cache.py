"""Bytes kept on disk between processes. Whatever goes wrong with it costs only time."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path

import texelrt

MOST_BYTES = 2**29
_SEAL_BYTES = 32
# The folder may hold a user's own files too. Only these are ever removed.
_OURS = re.compile(r"[0-9a-f]{64}\.texelrt(\.\w+)?")


class DiskCache:
    """An empty `folder` keeps nothing. A key must name all that its value depends on."""

    def __init__(self, folder: str, most_bytes: int = MOST_BYTES) -> None:
        self.folder, self._most_bytes = folder and os.path.abspath(folder), most_bytes
        self._held = most_bytes  # unknown, so the first write counts

    def get(self, key: str) -> bytes | None:
        """The value, or None if it is missing or damaged."""
        if not self.folder:
            return None
        path = os.path.join(self.folder, _name(key))
        try:
            with open(path, "rb") as file:
                seal, value = file.read(_SEAL_BYTES), file.read()
        except OSError:
            return None
        if seal != _seal(key, value):
            return None
        with suppress(OSError):
            os.utime(path)  # the least recently used go first
        return value

    def put(self, key: str, value: bytes) -> None:
        """Other processes see the whole value or none of it."""
        if not self.folder or len(value) > self._most_bytes // 2:
            return
        with suppress(OSError):
            os.makedirs(self.folder, mode=0o700, exist_ok=True)
            handle, partial = tempfile.mkstemp(prefix=f"{_name(key)}.", dir=self.folder)
            try:
                with open(handle, "wb") as file:
                    file.write(_seal(key, value) + value)
                os.replace(partial, os.path.join(self.folder, _name(key)))
            except BaseException:
                with suppress(OSError):  # which must not take the place of a Ctrl-C
                    os.unlink(partial)
                raise
            # Threads may miscount, or trim together, as processes do. Each trim counts afresh.
            self._held += _SEAL_BYTES + len(value)
            if self._held > self._most_bytes:
                self._trim()

    def _trim(self) -> None:
        files = []
        with os.scandir(self.folder) as entries:
            for entry in entries:
                if _OURS.fullmatch(entry.name):
                    with suppress(OSError):  # another process may have removed it
                        status = entry.stat()
                        files.append((status.st_mtime_ns, status.st_size, entry.path))
        self._held = sum(size for _, size, _ in files)
        if self._held <= self._most_bytes:
            return
        for _, size, path in sorted(files):
            if self._held <= self._most_bytes * 3 // 4:
                break
            with suppress(OSError):
                os.unlink(path)
            self._held -= size


@functools.cache
def code_digest() -> str:
    """For the keys of what texelrt's code makes. The version alone would miss an edited clone."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        with suppress(OSError):
            digest.update(path.read_bytes())
    return f"{texelrt.__version__} {digest.hexdigest()}"


def _name(key: str) -> str:
    return f"{hashlib.sha256(key.encode()).hexdigest()}.texelrt"


def _seal(key: str, value: bytes) -> bytes:
    return hashlib.sha256(_name(key).encode() + value).digest()
