"""The tokenizer of a folder, from its tokenizer.json."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from texelrt.errors import ModelError
from texelrt.language.extra import needs
from texelrt.language.tokenizer import BYTE_TOKEN, ENDS, TURN_TOKEN, unspelled


class HubTokenizer:
    def __init__(self, definition: str, config: Mapping[str, Any], stops: Iterable[Any]) -> None:
        library = needs("tokenizers")
        try:
            self._inner = inner = library.Tokenizer.from_str(definition)
        except Exception as error:  # the library raises no narrower kind
            raise ModelError(f"cannot read the model's tokenizer.json: {error}") from None
        inner.no_truncation()
        inner.no_padding()
        added = inner.get_added_tokens_decoder()
        for token in added.values():
            if not token.special and TURN_TOKEN.fullmatch(token.content):
                token.special = True
                inner.add_special_tokens([token])
        self._special = {at for at, token in added.items() if token.special}
        self._added = {at: token.content for at, token in added.items()}
        self.specials = [self._added[at] for at in self._special]
        self.size: int = inner.get_vocab_size()
        self.names = {
            name: text
            for name in ("bos_token", "eos_token", "unk_token", "pad_token")
            if isinstance(text := _field(config.get(name), "content"), str)
        }
        ends = map(inner.token_to_id, [*ENDS, self.names.get("eos_token", ENDS[0])])
        self.stops = {end for end in (*stops, *ends) if isinstance(end, int)}
        template = config.get("chat_template")
        if isinstance(template, list):
            template = next((x for x in template if _field(x, "name") == "default"), None)
        template = _field(template, "template")
        self.template = template if isinstance(template, str) else None
        self._byte_level = "ByteLevel" in repr(inner.decoder)

    def _encoding(self, text: str, around: bool = False, plain: bool = False) -> Any:
        self._inner.encode_special_tokens = plain
        return self._inner.encode(text, add_special_tokens=around)

    def encode(self, text: str) -> list[int]:
        return list(self._encoding(text, around=True).ids)

    def encode_chat(self, text: str, restore: Callable[[str], str]) -> list[int]:
        """A stretch is encoded alone only if it must be, since some tokenizers mark a beginning."""
        whole = self._encoding(text)
        ids: list[int] = []
        stretch: list[int] = []
        start = 0
        for token, (first, last) in [*zip(whole.ids, whole.offsets, strict=True), (-1, (None, 0))]:
            if token >= 0 and not (
                token in self._special and self._added[token] in text[first:last]
            ):
                stretch.append(token)
                continue
            if (restored := restore(text[start:first])) != text[start:first]:
                stretch = self._encoding(restored, plain=True).ids
            ids += [*stretch, token]
            stretch, start = [], last
        return ids[:-1]

    def piece(self, token: int, first: bool) -> bytes:
        name = self._inner.id_to_token(token)
        if name is None or token in self._special:
            return b""
        if self._byte_level:
            return name.encode() if token in self._added else unspelled(name)
        if byte := BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1])
        alone: str = self._inner.decode([token])
        return (alone if first else self._inner.decode([token, token])[len(alone) :]).encode()


def _field(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else value
