"""The tokenizers that GGUF files describe: SentencePiece's BPE, and byte-level BPE.

Merging is done here, since `tokenizers` takes longer to build a large model than this takes to
read a prompt, and cannot merge by scores. It only cuts the text into words.
"""

from __future__ import annotations

import functools
import heapq
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from texelrt.errors import InputError, ModelError, UnsupportedError
from texelrt.language.extra import needs
from texelrt.language.tokenizer import BYTE_TOKEN, ENDS, TURN_TOKEN, Finder, spelled, unspelled

_NORMAL, _UNKNOWN, _CONTROL, _ADDED, _UNUSED, _BYTE = range(1, 7)
_SPACE = "▁"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_ENDINGS, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_PLAIN = rf"{_ENDINGS}|{_LEAD}\p{{L}}+"
_CASED = rf"{_LEAD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"


def _pattern(words: str, digits: int, after_signs: str = "") -> str:
    signs = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_signs}]*"
    return rf"{words}|\p{{N}}{{1,{digits}}}|{signs}|\s*[\r\n]+|\s+(?!\S)|\s+"


_LLAMA3 = ("llama-bpe", "llama3", "llama-v3", "pixtral")
# By tokenizer.ggml.pre: the patterns that cut a text into words, one after another.
_PATTERNS = {
    **dict.fromkeys((*_LLAMA3, "dbrx", "smaug-bpe"), [_pattern(_PLAIN, 3)]),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), [_pattern(_PLAIN, 1)]),
    **dict.fromkeys(("smollm", "starcoder"), [r"\p{N}", _GPT2]),
    "gpt-2": [_GPT2],
    "gpt-4o": [_pattern(f"{_CASED}{_ENDINGS}?", 3, "/")],
    "tekken": [_pattern(_CASED, 1, "/")],
    "default": [r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]"],
}
# These take a word whole if they have it, and begin a text with a token unless the file objects.
_WHOLE_WORDS = (*_LLAMA3, "tekken")


def gguf_tokenizer(metadata: Mapping[str, Any]) -> GgufTokenizer | None:
    kind = str(metadata.get("tokenizer.ggml.model", "none"))
    if kind in ("none", "no_vocab"):
        return None
    if kind not in ("llama", "gpt2"):
        raise UnsupportedError(
            f"the tokenizer {kind!r} does not run; those that do are llama, gpt2"
        )
    return (_Sentences if kind == "llama" else _Bytes)(metadata)


def _merged(text: str, rank: Callable[[str, str], float | None]) -> list[str]:
    """Joins neighbours while any can be, the lowest rank first, and of equals the leftmost."""
    parts, before = list(text), list(range(-1, len(text)))
    queue: list[tuple[float, int, str, str]] = []

    def offer(left: int, right: int) -> None:
        if left >= 0 and right < len(parts):
            if (found := rank(parts[left], parts[right])) is not None:
                heapq.heappush(queue, (found, left, parts[left], parts[right]))

    for at in range(len(text) - 1):
        offer(at, at + 1)
    while queue:
        _, left, a, b = heapq.heappop(queue)
        right = left + len(a)
        if parts[left] == a and parts[right] == b:
            parts[left], parts[right], before[right + len(b)] = a + b, "", left
            offer(before[left], left)
            offer(left, right + len(b))
    return list(filter(None, parts))


class GgufTokenizer:
    def __init__(self, metadata: Mapping[str, Any], bos: int | None, eos: int | None) -> None:
        self._metadata = metadata
        self._tokens = self._strings("tokens")
        self.size = len(self._tokens)
        self._kinds = self._numbers("token_type", _NORMAL).astype(np.int32)
        self._ids = dict(zip(self._tokens, range(self.size), strict=True))
        self._bos, self._eos = self._id("bos", bos), self._id("eos", eos)
        ends = self._eos, self._id("eot"), self._id("eom"), *map(self._ids.get, ENDS)
        self.stops = {end for end in ends if end is not None}
        self._kinds[[*self.stops]] = _CONTROL
        marked = np.flatnonzero(np.isin(self._kinds, (_UNKNOWN, _CONTROL, _ADDED))).tolist()
        self._kinds[[at for at in marked if TURN_TOKEN.fullmatch(self._tokens[at])]] = _CONTROL
        self.specials = [self._tokens[at] for at in marked if self._kinds[at] != _ADDED]
        self._special = Finder(self.specials)
        self._added = Finder(self._tokens[at] for at in marked if self._kinds[at] == _ADDED)
        template = metadata.get("tokenizer.chat_template")
        self.template = template if isinstance(template, str) else None
        names = {"bos_token": self._bos, "eos_token": self._eos}
        self.names = {name: self._tokens[at] for name, at in names.items() if at is not None}
        # Phi 3's special tokens swallow the white space after them, and only its name says so.
        name = str(metadata.get("general.name")).lower()
        self._strips = "phi-3" in name or "phi3" in name
        self._adds_bos = False

    def _get(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(f"tokenizer.ggml.{key}", default)

    def _flag(self, key: str, default: bool) -> bool:
        return self._get(key, default) is True

    def _strings(self, key: str) -> list[str]:
        found = self._get(key)
        if not isinstance(found, list):
            raise ModelError(f"the model's tokenizer lacks its {key}")
        return found

    def _numbers(self, key: str, default: int) -> Any:
        found = self._get(key, np.full(self.size, default))
        if not isinstance(found, np.ndarray) or found.size != self.size:
            raise ModelError(
                f"the tokenizer has {self.size:,} tokens, but {np.size(found):,} {key}"
            )
        return found

    def _id(self, name: str, default: int | None = None) -> int | None:
        found = self._get(f"{name}_token_id", default)
        return found if isinstance(found, int) and 0 <= found < self.size else None

    def encode(self, text: str) -> list[int]:
        ids = self.encode_chat(text, str, once=False)
        return [*ids, self._eos] if self._flag("add_eos_token", False) and self._eos else ids

    def encode_chat(self, text: str, restore: Callable[[str], str], once: bool = True) -> list[int]:
        """Some templates write the first token themselves, and with `once` it is not doubled."""
        ids: list[int] = []
        strip = False
        for at, outer in enumerate(self._special.split(text)):
            for inner, part in enumerate(
                ["", outer] if at % 2 else self._added.split(restore(outer))
            ):
                if inner % 2:
                    ids.append(self._ids[part])
                    strip = self._strips and part not in ("<unk>", "<s>", "<|endoftext|>")
                elif part := part.lstrip(" \t\n\v\f\r") if strip else part:
                    ids += self._encode_plain(part)
        if self._adds_bos and self._bos is not None and not (once and ids[:1] == [self._bos]):
            ids.insert(0, self._bos)
        return ids

    def piece(self, token: int, first: bool) -> bytes:
        if token >= self.size or self._kinds[token] in (_UNKNOWN, _CONTROL, _UNUSED):
            return b""
        if self._kinds[token] == _ADDED:
            return self._tokens[token].encode("utf-8", "surrogateescape")
        return self._decode_plain(self._tokens[token], first)

    def _encode_plain(self, text: str) -> list[int]:
        raise NotImplementedError

    def _decode_plain(self, token: str, first: bool) -> bytes:
        raise NotImplementedError


class _Sentences(GgufTokenizer):
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        super().__init__(metadata, 1, 2)
        self._adds_bos = self._flag("add_bos_token", True)
        self._prefix = _SPACE if self._flag("add_space_prefix", True) else ""
        self._ranks = dict(zip(self._tokens, (-self._numbers("scores", 0)).tolist(), strict=True))
        for special in self.specials:
            self._ranks.pop(special, None)

    def _encode_plain(self, text: str) -> list[int]:
        ids, ranks = [], self._ranks
        for part in _merged(
            self._prefix + text.replace(" ", _SPACE), lambda a, b: ranks.get(a + b)
        ):
            names = [part] if part in ranks else [f"<0x{byte:02X}>" for byte in part.encode()]
            if not all(name in self._ids for name in names):
                raise InputError(f"the model's vocabulary cannot spell {part!r}")
            ids += [self._ids[name] for name in names]
        return ids

    def _decode_plain(self, token: str, first: bool) -> bytes:
        if byte := BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(byte[1])
        token = token.removeprefix(self._prefix) if first else token
        return token.replace(_SPACE, " ").encode("utf-8", "surrogateescape")


class _Bytes(GgufTokenizer):
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        super().__init__(metadata, None, None)
        style = str(self._get("pre", "")) or "default"
        if style not in _PATTERNS:
            raise UnsupportedError(
                f"the tokenizer's way to cut words, {style!r}, does not run; those that do are "
                f"{', '.join(_PATTERNS)}"
            )
        if not self._get("pre"):
            warnings.warn(
                "this old file does not say how its tokenizer cuts words, so its answers may be "
                "poor; convert it again",
                stacklevel=2,
            )
        library = needs("tokenizers")
        self._cutter = library.pre_tokenizers.Sequence(
            [library.pre_tokenizers.Split(library.Regex(x), "isolated") for x in _PATTERNS[style]]
        )
        self._whole = style in _WHOLE_WORDS
        self._adds_bos = self._flag("add_bos_token", self._whole)
        merges = self._strings("merges")
        self._ranks = dict(zip(reversed(merges), range(len(merges), 0, -1), strict=True))
        self._word = functools.lru_cache(2**16)(self._encode_word)

    def _encode_plain(self, text: str) -> list[int]:
        return [at for word, _ in self._cutter.pre_tokenize_str(text) for at in self._word(word)]

    def _encode_word(self, word: str) -> list[int]:
        word, ids = spelled(word), self._ids
        if self._whole and word in ids and self._kinds[ids[word]] != _CONTROL:
            return [ids[word]]
        parts = _merged(word, lambda a, b: self._ranks.get(f"{a} {b}"))
        # Some vocabularies lack a few bytes, which their own tokenizers leave out too.
        return [ids[x] for part in parts for x in ([part] if part in ids else part) if x in ids]

    def _decode_plain(self, token: str, first: bool) -> bytes:
        return unspelled(token)
