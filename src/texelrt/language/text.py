"""Turns ids into pieces of text, as they come."""

from __future__ import annotations

import codecs
from collections.abc import Iterable, Iterator, Sequence

from texelrt.language.tokenizer import Tokenizer


def pieces(ids: Iterable[int], tokenizer: Tokenizer, begins: bool) -> Iterator[str]:
    """A character whose bytes span tokens is kept whole. One that never ends is left out."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    for at, token in enumerate(ids):
        if text := decoder.decode(tokenizer.piece(token, begins and not at)):
            yield text


def until(texts: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """Ends before the first of `stops`, and holds back what may be the beginning of one."""
    held = ""
    for text in texts:
        held += text
        if found := [held.index(stop) for stop in stops if stop in held]:
            held = held[: min(found)]
            break
        starts = (at for at in range(len(held)) if any(s.startswith(held[at:]) for s in stops))
        if sure := next(starts, len(held)):
            yield held[:sure]
            held = held[sure:]
    if held:
        yield held
