"""`texelrt chat`"""

from __future__ import annotations

import contextlib
import select
import signal
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

import texelrt
from texelrt.cli import options
from texelrt.cli.display import device_line, note, printable
from texelrt.errors import InputError, OptionError

if TYPE_CHECKING:
    from texelrt import LanguageModel

SMALL_MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
_OFFER = f"{SMALL_MODEL} (a download of 270 MB, the first time)"
_PIPE_SECONDS = 5

Source = Annotated[
    str | None,
    typer.Argument(
        metavar="[MODEL]",
        help="A .gguf file or a folder of safetensors, also as hf://owner/repo/file.gguf "
        "or hf://owner/repo.",
    ),
]
Prompt = Annotated[
    str | None, typer.Argument(help="Answer this and end. What a pipe brings is added to it.")
]
Precision = Annotated[
    str | None, typer.Option(help="f16 or f32. It is f16 unless all the weights are float32.")
]


def chat(
    source: Source = None,
    prompt: Prompt = None,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the text, without the chat template.")
    ] = False,
    context: Annotated[
        int | None, typer.Option(min=1, help="The most tokens of a chat; by default 4,096.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(min=0, help="Of each answer.")] = None,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest.")] = 0.8,
    top_k: Annotated[int, typer.Option(min=0, help="0 keeps all.")] = 40,
    top_p: Annotated[float, typer.Option(min=0, max=1)] = 0.95,
    min_p: Annotated[float, typer.Option(min=0, max=1)] = 0.05,
    repeat_penalty: Annotated[float, typer.Option(min=0.01)] = 1.0,
    seed: Annotated[int | None, typer.Option(min=0)] = None,
    stop: Annotated[list[str] | None, typer.Option(help="End an answer before this.")] = None,
    backend: options.Backend = "auto",
    device: options.Device = None,
    precision: Precision = None,
    strict: options.Strict = False,
    flag: options.Flag = None,
) -> None:
    """Chat with a language model. Ctrl-C stops an answer, and Ctrl-D ends the chat."""
    if raw and system is not None:
        raise OptionError("--raw uses no template, so it has no place for --system")
    source = source or _offer()
    prompt = _whole_prompt(prompt)
    chosen = options.session_options(backend, device, precision, strict, flag)
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    sampling |= {"repeat_penalty": repeat_penalty}
    limits = {"max_tokens": max_tokens, "seed": seed, "stop": stop}
    note(f"Loading {source}")
    with texelrt.LanguageModel(source, context, **chosen) as model:
        note(device_line(model.device))
        talk = _Conversation(model, system, raw, sampling | limits)
        if prompt is None:
            _take_turns(talk)
        elif not talk.answer(prompt):
            raise typer.Exit(130)


def _offer() -> str:
    if not sys.stdin.isatty():
        raise OptionError(f"name a model; a small one is {_OFFER}")
    if not typer.confirm(f"No model was named. Use {_OFFER}?", default=True, err=True):
        raise typer.Exit(1)
    return SMALL_MODEL


def _whole_prompt(given: str | None) -> str | None:
    """None is for a chat at a terminal."""
    if sys.stdin.isatty():
        return given
    if given and _pipe_is_silent():
        note(f"Nothing came through the pipe in {_PIPE_SECONDS} seconds, so it is left out.")
        return given
    data = sys.stdin.buffer.read()
    encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    try:
        piped = data.decode(encoding).replace("\r\n", "\n").rstrip("\n")
    except UnicodeDecodeError as error:
        raise InputError(f"what the pipe brings is not UTF-8 at byte {error.start:,}") from None
    if not (given or piped.strip()):
        raise InputError("there is no prompt; give one as an argument, or through the pipe")
    return "\n\n".join(filter(None, (given, piped)))


def _pipe_is_silent() -> bool:
    """A program that starts this one often leaves it a pipe, and never writes to it."""
    with contextlib.suppress(OSError):  # Windows cannot tell
        return not select.select([sys.stdin], [], [], _PIPE_SECONDS)[0]
    return False


def _take_turns(talk: _Conversation) -> None:
    with contextlib.suppress(ImportError):  # Windows edits lines by itself
        import readline  # noqa: F401
    note("Ctrl-C stops an answer, /clear starts afresh, and Ctrl-D or /exit ends the chat.")
    while True:
        try:
            line = input("> ").strip()
        except (EOFError, KeyboardInterrupt):
            print()
            return
        if line == "/exit":
            return
        try:
            if line == "/clear":
                talk.turns.clear()
            elif line:
                talk.answer(line)
        except InputError as error:
            note(f"error: {error}")


class _Conversation:
    def __init__(
        self, model: LanguageModel, system: str | None, raw: bool, sampling: dict[str, Any]
    ) -> None:
        self._model, self._raw, self._sampling = model, raw, sampling
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self.turns: list[dict[str, str]] = []

    def answer(self, text: str) -> bool:
        """Whether it got to its end. What was said of it stays in the conversation."""
        question, said, whole = {"role": "user", "content": text}, [], True
        pieces = self._pieces(question)
        try:
            with _loading(self._model):
                piece = next(pieces, None)
            while piece is not None:
                said.append(piece)
                print(_harmless(piece), end="", flush=True)
                with _interrupt_afterwards():
                    piece = next(pieces, None)
        except KeyboardInterrupt:
            whole = False
        print(flush=True)
        self.turns += [question, {"role": "assistant", "content": "".join(said)}]
        _report(self._model)
        return whole

    def _pieces(self, question: dict[str, str]) -> Iterator[str]:
        from texelrt.language.model import TooLong

        if self._raw:
            return self._model.generate(question["content"], **self._sampling)
        kept = self.turns
        while True:
            try:
                pieces = self._model.chat([*self._system, *kept, question], **self._sampling)
                break
            except TooLong:
                if not kept:
                    raise
                # Half at once, since the rest must then be read again.
                kept = kept[max(2, len(kept) // 4 * 2) :]
        if kept is not self.turns:
            note(f"The context is full, so {len(self.turns) - len(kept)} messages are forgotten.")
            self.turns = kept
        return pieces


@contextlib.contextmanager
def _interrupt_afterwards() -> Iterator[None]:
    """Ctrl-C waits for the token under way, so that the cache stays whole. A second does not."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    pressed = []

    def postpone(*_: object) -> None:
        pressed.append(signal.signal(signal.SIGINT, usual))

    usual = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, postpone)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
    if pressed:
        raise KeyboardInterrupt


@contextlib.contextmanager
def _loading(model: LanguageModel) -> Iterator[None]:
    """The weights go to the device during the first run."""
    if model.stats.submits or not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner

    spinner = Spinner("line")

    def draw() -> Spinner:
        stats = model.stats
        done = min(stats.device_bytes / model.size, 1)
        spinner.update(
            text=f"{done:.0%} of {model.size / 2**20:,.0f} MiB on the device, "
            f"{stats.shaders_compiled} shaders compiled"
        )
        return spinner

    with Live(get_renderable=draw, console=Console(stderr=True), transient=True):
        yield


def _harmless(piece: str) -> str:
    """A model's text must not steer the terminal."""
    if not sys.stdout.isatty():
        return piece
    steers = (c not in "\n\t" and (c < " " or "\x7f" <= c <= "\x9f") for c in piece)
    return "".join(printable(c) if bad else c for c, bad in zip(piece, steers, strict=True))


def _report(model: LanguageModel) -> None:
    usage = model.usage
    if not usage.tokens:
        return
    read = usage.prompt_tokens - usage.cached_tokens
    line = f"Read {read:,} tokens in {usage.prompt_seconds:.2f} s"
    line += f" ({usage.cached_tokens:,} more were cached)" if usage.cached_tokens else ""
    if usage.tokens > 1:
        line += f"; wrote {usage.tokens:,} at {(usage.tokens - 1) / usage.seconds:,.1f} tokens/s"
    note(line)
