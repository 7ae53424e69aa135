"""The table of flags.

A flag takes its value from the first of: a keyword, an `override` block, the variable
`TEXELRT_<NAME>` in the environment, its default.
"""

from __future__ import annotations

import difflib
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, fields
from typing import Any

import platformdirs

from texelrt.errors import OptionError

__all__ = ["Flags", "override", "resolve"]

PREFIX = "TEXELRT_"
FEATURES = ("cooperative_matrix", "subgroups", "f16")
_UNUSED_FEATURES = ("int64",)  # accepted, though no shader needs them
_TRUE, _FALSE = ("true", "1", "yes", "on"), ("false", "0", "no", "off")


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about a wrong word: the nearest known one, or else all of them."""
    by_lower = {name.lower(): name for name in known}
    if close := difflib.get_close_matches(word.lower(), by_lower, n=1):
        return f"did you mean {by_lower[close[0]]!r}?"
    return f"choose from {', '.join(by_lower.values())}"


# A parser takes a Python value or its text, and raises ValueError with the cure.


def _one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        word = str(value).strip().lower()
        if word not in choices:
            raise ValueError(suggest(word, choices))
        return word

    return parse


def _boolean(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in _TRUE + _FALSE:
        raise ValueError(suggest(word, ("true", "false")))
    return word in _TRUE


def _size(value: Any) -> int | None:
    if value is None or str(value).strip().lower() in ("", "none"):
        return None
    try:
        size = int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        size = 0
    if size < 1 or isinstance(value, bool):
        raise ValueError("give a whole number above 0, or none")
    return size


def _words(value: object) -> list[str]:
    pieces = value.split(",") if isinstance(value, str) else value
    if not isinstance(pieces, list | tuple | set | frozenset):
        raise ValueError("give words with commas between them")
    return [word for piece in pieces if (word := str(piece).strip().lower())]


def _word_list(value: object) -> str:
    return ",".join(_words(value))


def _features(value: object) -> frozenset[str]:
    parse = _one_of(*FEATURES)
    return frozenset(word if word in _UNUSED_FEATURES else parse(word) for word in _words(value))


def _folder(value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("give a folder, or an empty string for none")
    return os.path.expanduser(os.fsdecode(value))


def _flag(default: object, parse: Callable[[Any], object], meaning: str) -> Any:
    """One row of the table. A callable default is called each time that it is needed."""
    make = default if callable(default) else lambda: default
    return field(default_factory=make, metadata={"parse": parse, "meaning": meaning})


@dataclass(frozen=True, kw_only=True)
class Flags:
    """The value of every flag. `resolve` makes one from checked values."""

    print_shader: str = _flag(
        "", _word_list, "Print shaders: all, or comma-separated words matched against their keys"
    )
    shape_uniforms: bool = _flag(
        True, _boolean, "Pass sizes as uniforms; false writes every size into the shader"
    )
    replan: bool = _flag(
        True, _boolean, "Serve new shapes from a plan at hand, and build better ones meanwhile"
    )
    cpu_forward: bool = _flag(
        True, _boolean, "Keep tiny ops on host-resident values on the host; off under strict"
    )
    cache_dir: str = _flag(
        lambda: platformdirs.user_cache_dir("texelrt", appauthor=False),
        _folder,
        "Where compiled shaders are kept; empty turns the disk cache off",
    )
    storage: str = _flag(
        "auto",
        _one_of("auto", "buffer", "texture"),
        "Vulkan: what holds a tensor: auto, buffer or texture",
    )
    packed_dim: str = _flag(
        "auto",
        _one_of("auto", "width", "height", "channels"),
        "Vulkan: the dimension packed into a texel: auto, width, height or channels",
    )
    pack: bool = _flag(True, _boolean, "GL: keep 2x2 values in a texel")
    max_texture_size: int | None = _flag(
        None, _size, "GL and Vulkan: the longest edge of a texture; none takes the device's"
    )
    max_size_for_narrow_texture: int | None = _flag(
        None, _size, "GL: a texture one texel wide and longer than this is made square"
    )
    auto_squarify_narrow_texture: bool = _flag(
        False, _boolean, "GL: max_size_for_narrow_texture defaults to half of max_texture_size"
    )
    self_check: bool = _flag(
        True, _boolean, "Check a new device's fast paths against known answers before using them"
    )
    disable: frozenset[str] = _flag(
        frozenset(), _features, f"Device features to leave unused: {', '.join(FEATURES)}"
    )

    def changed(self) -> dict[str, Any]:
        """Those that are not at their defaults."""
        defaults = vars(Flags())
        return {name: value for name, value in vars(self).items() if value != defaults[name]}


_TABLE = {row.name: row for row in fields(Flags)}
_overrides: ContextVar[Mapping[str, Any]] = ContextVar("texelrt.flags")


def _parse(name: str, value: object, shown_as: str) -> Any:
    try:
        return _TABLE[name].metadata["parse"](value)
    except ValueError as error:
        raise OptionError(f"{shown_as} cannot be {value!r}; {error}") from None


def _from_keywords(keywords: Mapping[str, object]) -> dict[str, Any]:
    for name in keywords:
        if name not in _TABLE:
            raise OptionError(f"there is no flag {name!r}; {suggest(name, _TABLE)}")
    return {name: _parse(name, value, f"the flag {name}") for name, value in keywords.items()}


def _from_environment() -> dict[str, Any]:
    names = {PREFIX + name.upper(): name for name in _TABLE}
    values = {}
    for variable in os.environ:
        if variable in names:
            values[names[variable]] = _parse(names[variable], os.environ[variable], variable)
        elif variable.startswith(PREFIX):
            # Without the prefix, which would make every name look close.
            cure = suggest(variable.removeprefix(PREFIX), map(str.upper, _TABLE))
            raise OptionError(f"the environment sets {variable}, which is no flag; {cure}")
    return values


def resolve(**keywords: object) -> Flags:
    """The flags in force here, with `keywords` on top."""
    return Flags(**{**_from_environment(), **_overrides.get({}), **_from_keywords(keywords)})


def among(options: Mapping[str, object]) -> Flags:
    """`resolve` for all of a session's options, of which four are no flags."""
    others = ("backend", "device", "precision", "strict")
    return resolve(**{name: value for name, value in options.items() if name not in others})


@contextmanager
def override(**keywords: object) -> Iterator[None]:
    """Sets flags for what this thread or task opens inside the block."""
    token = _overrides.set({**_overrides.get({}), **_from_keywords(keywords)})
    try:
        yield
    finally:
        _overrides.reset(token)
