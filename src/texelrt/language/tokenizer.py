"""What the tokenizers of both formats have in common."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Protocol

# Files often name only one of the tokens with which their model ends an answer.
ENDS = (
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>"),
    *("<|endoftext|>", "<|end_of_text|>"),
)
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Tokens that mark turns, which some files do not call special.
TURN_TOKEN = re.compile(r"<[|｜].*[|｜]>|<(start|end)_of_turn>")

# Byte-level vocabularies spell each byte as a character that can be printed.
_PRINTABLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
_SPELLING = dict(zip(sorted({*range(256)} - _PRINTABLE), range(256, 324), strict=True))
_BYTES = {character: byte for byte, character in _SPELLING.items()}


class Tokenizer(Protocol):
    size: int
    stops: set[int]
    specials: list[str]  # the texts that a message must not be able to say
    template: str | None
    names: dict[str, str]  # for the template: bos_token and the like

    def encode(self, text: str) -> list[int]:
        """With special tokens read as such, and those that the model wants around a text."""

    def encode_chat(self, text: str, restore: Callable[[str], str]) -> list[int]:
        """What stands between special tokens goes through `restore`, and is then only text."""

    def piece(self, token: int, first: bool) -> bytes:
        """A token's text, which is empty for a special one. A text's `first` has no added space."""


def spelled(text: str) -> str:
    return text.encode("utf-8", "surrogateescape").decode("latin-1").translate(_SPELLING)


def unspelled(token: str) -> bytes:
    try:
        return token.translate(_BYTES).encode("latin-1")
    except UnicodeEncodeError:  # it was added to the vocabulary as it is
        return token.encode("utf-8", "surrogateescape")


class Finder:
    """Splits a text at any of some strings, the longest first."""

    def __init__(self, strings: Iterable[str]) -> None:
        self._strings = sorted(filter(None, set(strings)), key=len, reverse=True)

    def split(self, text: str) -> list[str]:
        """Those that were found are at the odd places."""
        present = [string for string in self._strings if string in text]
        return re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
