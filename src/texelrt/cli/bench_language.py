"""`texelrt bench FILE.gguf`"""

from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

import typer

from texelrt.cli.display import device_line, milliseconds, say, show_profile, table

_PANEL = "Language models"
Precision = Annotated[
    str | None,
    typer.Option(help="f32, or f16 for half storage and matrix units, as language models have."),
]
Depths = Annotated[
    list[int] | None,
    typer.Option(
        "--depth", min=0, max=2**24, rich_help_panel=_PANEL, help="Tokens already in the cache."
    ),
]
PromptTokens = Annotated[
    int, typer.Option(min=0, max=2**24, rich_help_panel=_PANEL, help="How many to read.")
]
Tokens = Annotated[
    int, typer.Option(min=0, max=2**24, rich_help_panel=_PANEL, help="How many to generate.")
]


def is_language_model(model: str) -> bool:
    whole_repository = model.startswith("hf://") and model.rstrip("/").count("/") == 3
    return (
        model.lower().endswith(".gguf") or whole_repository or Path(model, "config.json").exists()
    )


def bench_language(
    source: str,
    depths: list[int],
    prompt: int,
    tokens: int,
    runs: int,
    profile: bool,
    trace: Path | None,
    options: dict[str, Any],
) -> None:
    from texelrt.language import sources, speed
    from texelrt.language.decoder import Decoder
    from texelrt.language.sampling import Sampler

    start = perf_counter()
    decoder = Decoder(sources.read(source), max(depths) + max(prompt, tokens, 1), **options)
    with decoder.step:
        next(decoder.tokens([0], Sampler()))
        first = perf_counter() - start
        say(f"{device_line(decoder.device)}, {decoder.precision}")
        tests = {f"prompt of {prompt}": (prompt, 1), f"decoding {tokens}": (1, tokens)}
        rows = []
        for depth in depths:
            for name, sizes in tests.items():
                if all(sizes):
                    rate = speed.measure(decoder, depth, *sizes, runs).tokens_a_second
                    rows.append((name, depth, f"{rate:,.1f}", decoder.step.stats.dispatches))
        table(("test", "depth", "tokens/s", "dispatches"), rows)
        held = decoder.step.stats.device_bytes / 2**20
        say(f"First token after {milliseconds(first)}; {held:,.1f} MiB of device memory")
        if profile or trace:
            show_profile(
                decoder.profile(depths[-1], 1 if tokens else max(prompt, 1)), profile, trace
            )
