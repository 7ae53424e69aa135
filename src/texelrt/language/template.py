"""Writes a conversation as the model's own template does.

A template is a stranger's code. jinja2's sandbox keeps it from Python, and limits here keep it
from running for ever or filling the memory by accident.
"""

from __future__ import annotations

import json
import re
import secrets
import sys
import time
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from texelrt.errors import InputError, ModelError, TexelError
from texelrt.language.extra import needs
from texelrt.language.tokenizer import Finder, Tokenizer

_MOST_SECONDS = 3.0
_MOST_ITEMS = 2**25  # in one string or list


class Template:
    def __init__(self, tokenizer: Tokenizer) -> None:
        if tokenizer.template is None:
            raise ModelError("the model has no chat template; it can only continue a text")
        self._tokenizer, self._specials = tokenizer, Finder(tokenizer.specials)
        try:
            self._template = _environment().from_string(_source(tokenizer.template))
        except (needs("jinja2").TemplateError, RecursionError, SyntaxError) as error:
            raise ModelError(f"the model's chat template is not valid: {error}") from None

    def ids(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """Special tokens in a message go through the template in disguise, and stay text."""
        mark, hidden = str(secrets.randbits(96)), list[str]()

        def hide(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {hide(key): hide(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return list(map(hide, value))
            if not isinstance(value, str):
                return value
            parts = self._specials.split(checked_text(value))
            for at in range(1, len(parts), 2):
                hidden.append(parts[at])
                parts[at] = f"({mark}.{len(hidden) - 1})"
            return "".join(parts)

        def restore(text: str) -> str:
            return re.sub(rf"\({mark}\.(\d+)\)", lambda found: hidden[int(found[1])], text)

        return self._tokenizer.encode_chat(self._render(hide(_checked(messages))), restore)

    def _render(self, messages: list[dict[str, Any]]) -> str:
        deadline, tracer = time.thread_time() + _MOST_SECONDS, sys.gettrace()

        def watch(*_: Any) -> Any:
            if time.thread_time() > deadline:
                raise TimeoutError(f"it ran for more than {_MOST_SECONDS:g} seconds")
            return watch

        names, parts, length = self._tokenizer.names, [], 0
        sys.settrace(watch)
        try:
            for part in self._template.generate(
                messages=messages, add_generation_prompt=True, tools=None, **names
            ):
                parts.append(part)
                _check_size(length := length + len(part))
        except TexelError:
            raise
        except Exception as error:  # a template can raise anything
            raise ModelError(f"the model's chat template failed: {error}") from None
        finally:
            sys.settrace(tracer)
        return checked_text("".join(parts))


def checked_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the text is not Unicode at character {error.start}") from None
    return text


def _checked(messages: Any) -> list[dict[str, Any]]:
    """Content that is a list of texts, as some services have it, becomes one text."""
    shape = 'messages are a list of {"role": ..., "content": ...}, each with a text'
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f"{shape}; not {messages!r:.60}")
    result = []
    for message in messages:
        content = message.get("content") if isinstance(message, Mapping) else None
        if isinstance(content, list):
            texts: Any = [part.get("text") if isinstance(part, Mapping) else 0 for part in content]
            content = "".join(texts) if all(isinstance(x, str) for x in texts) else None
        if not isinstance(content, str) or not isinstance(message.get("role"), str):
            raise InputError(f"{shape}; one is {message!r:.60}")
        result.append({**message, "content": content})
    return result


def _check_size(size: float) -> None:
    if size > _MOST_ITEMS:
        raise OverflowError(f"it makes a value of more than {_MOST_ITEMS:,} items")


def _refuse(reason: object) -> NoReturn:
    raise InputError(f"the model's chat template refuses these messages: {reason}")


def _bounded(sign: str, function: Any) -> Any:
    def apply(a: Any, b: Any) -> Any:
        if isinstance(a, int) and isinstance(b, int):
            bits = a.bit_length() * b if sign == "**" else a.bit_length() + b.bit_length()
            _check_size(bits * 1024)
        elif sign != "**":
            sizes = [len(x) if hasattr(x, "__len__") else x for x in (a, b)]
            if all(isinstance(size, int) for size in sizes):
                _check_size(function(*sizes))
        return function(a, b)

    return apply


def _environment() -> Any:
    """With the settings and the names that templates expect from transformers."""
    environment = needs("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.intercepted_binops = frozenset(["+", "*", "**"])
    for sign in environment.intercepted_binops:
        environment.binop_table[sign] = _bounded(sign, environment.binop_table[sign])
    environment.filters["tojson"] = lambda value, ensure_ascii=False, **options: json.dumps(
        value, ensure_ascii=ensure_ascii, **options
    )
    environment.globals |= {
        "raise_exception": _refuse,
        "strftime_now": lambda form: datetime.now().strftime(form),
    }
    return environment


def _source(template: str) -> str:
    """The tag `generation` only marks what training learns from."""
    begun = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", template.lstrip("\ufeff"))
    return re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", begun)
