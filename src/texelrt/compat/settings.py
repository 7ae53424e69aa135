"""What `install` was told: how to open models, and which."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from texelrt.errors import OptionError


@dataclass(frozen=True)
class Settings:
    backend: str = "auto"
    device: int | str | None = None
    precision: str = "f32"
    strict: bool = False
    flags: dict[str, Any] = field(default_factory=dict)
    only: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()

    def chooses(self, name: str) -> bool:
        wanted = not self.only or any(_matches(pattern, name) for pattern in self.only)
        return wanted and not any(_matches(pattern, name) for pattern in self.skip)


current = Settings()


def patterns(option: str, given: str | os.PathLike[str] | Iterable[str]) -> tuple[str, ...]:
    items: list[Any] = list(given) if isinstance(given, list | tuple | set | frozenset) else [given]
    if not all(isinstance(item, str | os.PathLike) and item for item in items):
        raise OptionError(f"{option} is a pattern or a list of patterns, not {given!r}")
    return tuple(map(os.fspath, items))


def _matches(pattern: str, name: str) -> bool:
    """A pattern is a part of the path, or with wildcards all of it from some folder on."""
    pattern, name = (text.replace(os.sep, "/").lower() for text in (pattern, name))
    pattern = pattern.removeprefix("./")
    return pattern in name or fnmatchcase(name, pattern) or fnmatchcase(name, f"*/{pattern}")
