"""`texelrt.LanguageModel`. The compiler is imported only while the driver starts."""

from __future__ import annotations

import functools
import itertools
import os
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from texelrt import backends
from texelrt.backends import forks
from texelrt.backends.base import Device, Stats
from texelrt.errors import InputError, ModelError, OptionError
from texelrt.flags import suggest
from texelrt.language import text
from texelrt.language.options import check_option
from texelrt.language.template import Template, checked_text
from texelrt.language.tokenizer import Tokenizer
from texelrt.primitives.types import Array

if TYPE_CHECKING:
    from texelrt.language.sampling import Sampler

Stops = str | int | Iterable[str | int] | None
_OPTIONS = (
    "max_tokens",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repeat_penalty",
    "seed",
    "stop",
)


class TooLong(InputError):
    """The prompt does not fit in the context."""


@dataclass
class Usage:
    """Of one answer, so far. Its seconds are those spent in the model."""

    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt, which were not read again
    tokens: int = 0
    prompt_seconds: float = 0.0  # up to the first token
    seconds: float = 0.0  # for the others


class LanguageModel:
    """A .gguf file, a folder of safetensors, or hf://owner/repo[/file.gguf].

    `context` is the most tokens of a prompt and its answer: by default 4,096, or what the model
    was trained for if that is less. The other options are a session's, but `precision` is "f16"
    unless all the weights are float32.
    """

    def __init__(
        self, source: str | os.PathLike[str], context: int | None = None, **options: Any
    ) -> None:
        if context is not None:
            check_option("context", context, 1, 2**24, whole=True)
        with backends.starting(options.get("backend", "auto"), options.get("device")):
            from texelrt.language import sources
            from texelrt.language.decoder import Decoder

            checkpoint = sources.read(source)
        self._decoder = decoder = Decoder(checkpoint, context and int(context), **options)
        self._tokenizer, self._lock = checkpoint.tokenizer(), threading.RLock()
        forks.renew_lock(self, "_lock")
        self.context, self.vocabulary = decoder.config.context, decoder.vocabulary
        self.size = decoder.weight_bytes + decoder.cache_bytes  # in bytes, on the device
        self.usage = Usage()
        if context not in (None, 4096) and self.context > decoder.config.trained_context:
            warnings.warn(
                f"the model was trained for {decoder.config.trained_context:,} tokens, so its text "
                f"gets worse before the end of a context of {self.context:,}",
                stacklevel=2,
            )

    @property
    def device(self) -> Device:
        return self._decoder.device

    @property
    def stats(self) -> Stats:
        """As a session's."""
        return self._decoder.step.stats

    def tokenize(self, text: str) -> list[int]:
        """With the token that begins a text, if the model has one. Special tokens count as such."""
        if not isinstance(text, str):
            raise InputError(f"only a str can be tokenized, not {type(text).__name__}")
        with self._lock:
            return self._text_tokenizer().encode(checked_text(text))

    def logits(self, ids: Sequence[int] | Array) -> Array:
        """float32 [len(ids), vocabulary]: row i is for the token after ids[i]."""
        return self._decoder.logits(self._checked(ids))

    def generate(self, prompt: str | Sequence[int] | Array, **options: Any) -> Iterator[Any]:
        """Continues a text or a list of ids, in pieces of text. With no tokenizer, it gives ids.

        The options are `max_tokens`, `temperature` (0.8; 0 takes the likeliest token), `top_k`
        (40; 0 for all), `top_p` (0.95), `min_p` (0.05), `repeat_penalty` (1), `seed`, and `stop`:
        texts or ids before which to end.
        """
        ids = self.tokenize(prompt) if isinstance(prompt, str) else prompt
        return self._answer(self._checked(ids), False, **options)

    def chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> Iterator[str]:
        """Like `generate`, through the model's template. Special tokens in a message stay text."""
        with self._lock:
            ids = self._template.ids(messages)
        return self._answer(self._checked(ids), True, **options)

    def close(self) -> None:
        """Gives the device's memory back."""
        self._decoder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @functools.cached_property
    def _template(self) -> Template:
        return Template(self._text_tokenizer())

    def _text_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ModelError(
                "the model has no tokenizer (in a folder, tokenizer.json), so it takes only ids"
            )
        return self._tokenizer

    def _checked(self, given: Any) -> list[int]:
        try:
            ids = np.asarray(given)
        except ValueError:
            ids = np.array(None)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise InputError(f"ids are one list of integers, not {given!r:.60}")
        if (wrong := ids[(ids < 0) | (ids >= self.vocabulary)]).size:
            raise InputError(f"the id {wrong[0]} is not among the model's {self.vocabulary:,}")
        if ids.size > self.context:
            raise TooLong(
                f"the prompt has {ids.size:,} tokens, but the context holds {self.context:,}; "
                "shorten it, or ask for a longer context"
            )
        return list(ids.tolist())

    def _answer(
        self,
        ids: list[int],
        begins: bool,
        /,
        max_tokens: int | None = None,
        temperature: float = 0.8,
        top_k: int | None = 40,
        top_p: float = 0.95,
        min_p: float = 0.05,
        repeat_penalty: float = 1.0,
        seed: int | None = None,
        stop: Stops = None,
        **others: Any,
    ) -> Iterator[Any]:
        """Not a generator, so that a mistake is raised by the call that made it."""
        for name in others:
            raise OptionError(f"an answer has no option {name!r}; {suggest(name, _OPTIONS)}")
        if not ids:
            raise InputError("the prompt has no tokens")
        if max_tokens is not None:
            check_option("max_tokens", max_tokens, 0, whole=True)
        from texelrt.language.sampling import Sampler

        sampler = Sampler(temperature, top_k, top_p, min_p, repeat_penalty, seed)
        texts, ends = _stops(stop)
        if self._tokenizer is None and not texts:
            return self._tokens(ids, sampler, max_tokens, ends)
        tokenizer = self._text_tokenizer()
        tokens = self._tokens(ids, sampler, max_tokens, ends | tokenizer.stops)
        return text.until(text.pieces(tokens, tokenizer, begins), texts)

    def _tokens(
        self, ids: list[int], sampler: Sampler, most: int | None, ends: set[int]
    ) -> Iterator[int]:
        self.usage = usage = Usage(len(ids))
        start = perf_counter()
        for token in itertools.islice(self._decoder.tokens(ids, sampler), most):
            if usage.tokens:
                usage.seconds += perf_counter() - start
            else:
                usage.prompt_seconds = perf_counter() - start
                usage.cached_tokens = self._decoder.reused
            usage.tokens += 1
            if token in ends:
                return
            yield token
            start = perf_counter()
        if usage.tokens != most:
            warnings.warn(
                f"the answer ends here: the context of {self.context:,} is full", stacklevel=2
            )


def _stops(stop: Stops) -> tuple[list[str], set[int]]:
    many = isinstance(stop, Iterable) and not isinstance(stop, str | bytes)
    stops: list[Any] = [] if stop is None else list(stop) if many else [stop]  # type: ignore[arg-type]
    if not all(isinstance(x, int | np.integer) or (isinstance(x, str) and x) for x in stops):
        raise OptionError(f"stop takes texts that are not empty, or ids; not {stop!r:.60}")
    ids = {int(x) for x in stops if not isinstance(x, str)}
    return [x for x in stops if isinstance(x, str)], ids
