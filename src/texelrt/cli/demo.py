"""`texelrt demo`"""

import signal
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Annotated, Any

import typer

from texelrt.cli import options
from texelrt.cli.display import DRIVER_ADVICE, device_line, milliseconds, note, say, table
from texelrt.cli.export import write_folder
from texelrt.errors import OptionError, UnsupportedError

REPOSITORY = "hf://Xenova/all-MiniLM-L6-v2"
QUERY = "How can I speed up my neural network?"
SENTENCES = (
    "The bakery on the corner sells warm bread every morning.",
    "Graphics cards run deep learning models much faster than processors do.",
    "A kitten fell asleep on the windowsill.",
    "Half-precision arithmetic cuts the time that inference takes.",
    "The night train to Vienna leaves from platform four.",
    "Heavy rain is expected along the coast tomorrow.",
    "She scored the winning goal in the last minute.",
    "The central bank left interest rates unchanged.",
)
_MAX_TOKENS = 256  # the longest text that the model was trained for


def demo(
    query: Annotated[str, typer.Argument(help="What to search for.")] = QUERY,
    backend: options.Backend = "auto",
    device: options.Device = None,
    precision: options.Precision = "f32",
    strict: options.Strict = False,
    flag: options.Flag = None,
    web: Annotated[
        bool, typer.Option("--web", help="Serve a page that does it in your browser.")
    ] = False,
    port: Annotated[int, typer.Option(help="For --web; 0 takes any that is free.")] = 0,
) -> None:
    """Search a few sentences by meaning, with MiniLM from the Hugging Face hub."""
    if not (find_spec("tokenizers") and find_spec("huggingface_hub")):
        raise UnsupportedError(
            "the demo needs the extra 'demo': pip install huggingface_hub tokenizers~=0.21"
        )
    if web and device is not None:
        raise OptionError("with --web the browser chooses the device")
    note(f"Loading {REPOSITORY} (a download of 90 MB, the first time)")
    model = f"{REPOSITORY}/onnx/model.onnx"
    if web:
        return _serve(model, query, backend, precision, flag, port)
    feeds = _tokenize([query, *SENTENCES])
    with options.open_session(model, backend, device, precision, strict, flag) as session:
        times = []
        for _ in range(4):
            start = perf_counter()
            states = session.run(None, feeds)[0]
            times.append(perf_counter() - start)
        used = session.device
    ranking = sorted(zip(_scores(states, feeds["attention_mask"]), SENTENCES, strict=True))
    say(f"Query: {query}")
    print()
    table(("score", "sentence"), [(f"{score: .3f}", text) for score, text in reversed(ranking)])
    print()
    say(f"{device_line(used)}, {precision}")
    say(
        f"Time: {milliseconds(sorted(times[1:])[1])} for {len(states)} sentences "
        f"(the first run took {milliseconds(times[0])})"
    )
    if used.kind == "host" and backend == "auto" and device is None:
        say(DRIVER_ADVICE)


def _serve(
    model: str, query: str, backend: str, precision: str, flag: list[str] | None, port: int
) -> None:
    from texelrt.graph.files import download
    from texelrt.web.demo import DIMS, PAGE, add_search_page
    from texelrt.web.serving import Server

    backends = None if backend == "auto" else ["webgl" if backend == "gl" else backend]
    with (
        TemporaryDirectory(prefix="texelrt-") as name,
        Server(folder := Path(name), port) as server,
    ):
        write_folder(model, folder, DIMS, precision, backends, flag)
        add_search_page(folder, download(f"{REPOSITORY}/tokenizer.json"), query, SENTENCES)
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the folder goes
        with suppress(KeyboardInterrupt):
            print(f"Open {server.url}{PAGE} in a browser. Ctrl-C stops the server.", flush=True)
            server.serve_forever()


def _tokenize(texts: list[str]) -> dict[str, Any]:
    import numpy as np
    from tokenizers import Tokenizer

    from texelrt.graph.files import download

    tokenizer = Tokenizer.from_file(str(download(f"{REPOSITORY}/tokenizer.json")))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(_MAX_TOKENS)
    encodings = tokenizer.encode_batch(texts)
    return {
        "input_ids": np.array([each.ids for each in encodings], np.int64),
        "attention_mask": np.array([each.attention_mask for each in encodings], np.int64),
        "token_type_ids": np.array([each.type_ids for each in encodings], np.int64),
    }


def _scores(states: Any, mask: Any) -> list[float]:
    """The cosine between the first text's mean token state and that of each other text."""
    vectors = (states * mask[..., None]).sum(axis=1)
    vectors /= (vectors**2).sum(axis=1, keepdims=True) ** 0.5
    return [float(score) for score in vectors[1:] @ vectors[0]]
