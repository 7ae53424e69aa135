"""Puts an export in its folder, and leaves alone whatever else is there."""

from __future__ import annotations

import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from texelrt.errors import OptionError
from texelrt.web.writing import DATA

MANIFEST, MARK = "model.json", "texelrt-web"
_STAGING = ".texelrt-"
_OURS = re.compile(r"[0-9a-f]{32}\.(bin|json)")


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Gives a folder to write to. Only if the block ends well do its files replace the old ones."""
    try:
        _check(folder)
        is_new = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(prefix=_STAGING, dir=folder))
        try:
            (staging / DATA).mkdir()
            yield staging
            _move(staging, folder)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            if is_new:
                with suppress(OSError):  # it goes only if it is empty
                    folder.rmdir()
    except OSError as error:
        raise OptionError(f"cannot write to {str(folder)!r}: {error.strerror or error}") from None


def _check(folder: Path) -> None:
    if not folder.exists() or all(path.name.startswith(_STAGING) for path in folder.iterdir()):
        return
    with suppress(FileNotFoundError, ValueError, AttributeError):
        if json.loads((folder / MANIFEST).read_bytes()).get("format") == MARK:
            return
    raise OptionError(f"{str(folder)!r} holds files and is no export; choose a new or empty folder")


def _move(staging: Path, folder: Path) -> None:
    """The manifest moves last, and the old one's files stay until then."""
    (folder / DATA).mkdir(exist_ok=True)
    data = {path.name for path in (staging / DATA).iterdir()}
    for name in data:
        (staging / DATA / name).replace(folder / DATA / name)
    for path in sorted(staging.iterdir(), key=lambda path: path.name == MANIFEST):
        if path.is_file():
            path.replace(folder / path.name)
    for path in list((folder / DATA).iterdir()):
        if _OURS.fullmatch(path.name) and path.name not in data:
            path.unlink()
