"""SmolLM2-135M decoding in f16 with its KV cache on the device, beside PyTorch CUDA eager.

Each step brings the likeliest token to the host. The ONNX graph and PyTorch are then fed the same
seeded token, so that all their logits can be checked against onnxruntime's CPU in f32.
`LanguageModel` runs a GGUF file of the same shapes. It reads back only the token that it chose, and
goes on from that, so its tokens are checked against NumPy.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import command, gguf_files, llama
from benchmarks.isolation import Failure, measure_each
from benchmarks.language import SHORTFALL_LIMIT
from benchmarks.llama import Sizes
from benchmarks.report import table
from benchmarks.workloads import ERROR_LIMITS, Array, relative_error

PROMPT = 16
FIRST = 2  # tokens after the prompt, during which a runner may still compile
RATIOS = {
    ("torch-eager", "texelrt"): "\nPyTorch takes {:.2f} times as long as texelrt",
    ("texelrt", "LanguageModel"): "\nThe ONNX graph takes {:.2f} times as long as LanguageModel",
}
Record = dict[str, Any]


def _timed(step: Callable[[int, int], Any], count: int) -> tuple[list[Any], float]:
    """Runs the prompt, and gives each later token's logits and their milliseconds in all."""
    step(0, PROMPT)
    start = time.perf_counter()
    logits = [step(at, at + 1) for at in range(PROMPT, count)]
    return logits, 1e3 * (time.perf_counter() - start)


def _measured(step: Callable[[int, int], Any], count: int, passes: int) -> tuple[list[Any], Record]:
    runs = [_timed(step, count) for _ in range(passes)]
    ms = statistics.median(ms for _, ms in runs)
    return runs[-1][0], {"ms": ms, "first pass, ms": runs[0][1]}


def _feeds(tokens: Array, start: int, end: int) -> dict[str, Any]:
    return {"input_ids": tokens[:, start:end], "attention_mask": np.ones((1, end), np.int64)}


def reference(sizes: Sizes, tokens: Array) -> Iterator[Array | None]:
    import onnxruntime

    model = llama.to_onnx(sizes, llama.seeded_weights(sizes), np.float32).SerializeToString()
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    feeds = _feeds(tokens, 0, tokens.size) | llama.empty_cache(sizes, np.float32)
    (logits,) = session.run(["logits"], feeds)
    del session
    yield None
    yield logits[0, PROMPT:]


def on_texelrt(sizes: Sizes, tokens: Array, passes: int, backend: str) -> Iterator[Record | None]:
    import texelrt

    model = llama.to_onnx(sizes, llama.seeded_weights(sizes), np.float16)
    # Without the disk cache, every shader that is needed counts as compiled.
    session = texelrt.InferenceSession(model, backend, precision="f16", strict=True, cache_dir="")
    kept = tuple(output.name for output in session.get_outputs()[1:])
    empty, cache = llama.empty_cache(sizes, np.float16), {}

    def step(start: int, end: int) -> Array:
        feeds = _feeds(tokens, start, end) | (cache if start else empty)
        logits, *present = session.run(None, feeds, on_device=kept)
        cache.update(zip(empty, present, strict=True))
        logits[0, -1].argmax()
        return logits[0, -1]

    _timed(step, PROMPT + FIRST)
    before = session.stats
    yield None
    logits, record = _measured(step, tokens.size, passes)
    after = session.stats
    step(0, PROMPT)
    totals = [session.stats.bytes_moved]
    for at in range(PROMPT, tokens.size):
        step(at, at + 1)
        totals.append(session.stats.bytes_moved)
    moved = np.diff(totals).tolist()  # written by kernels or copied; attention's reading is not
    early, late = moved[: (len(moved) + 1) // 2], moved[len(moved) // 2 :]
    yield record | {
        "logits": np.stack(logits),
        "dispatches a token": after.dispatches,
        "later shaders": after.shaders_compiled - before.shaders_compiled,
        "later plans": after.plans_built - before.plans_built,
        "later recordings": after.recordings - before.recordings,
        "KiB moved, a token of the first half": statistics.median(early) / 1024,
        "KiB moved, a token of the second half": statistics.median(late) / 1024,
        "KiB moved, on average": statistics.mean(early + late) / 1024,
    }


def on_language_model(
    sizes: Sizes, tokens: Array, passes: int, backend: str
) -> Iterator[Record | None]:
    import texelrt

    shape = replace(gguf_files.SHAPES["135M"], layers=sizes.layers)
    prompt, answers = tokens[0, :PROMPT].tolist(), []
    ids: list[int] = []

    def step(start: int, end: int) -> None:
        if not start:
            ids[:], answers[:] = prompt, [model.generate(prompt, temperature=0)]
        ids.append(next(answers[0]))

    with tempfile.TemporaryDirectory() as folder:
        gguf_files.write(path := Path(folder, "llama.gguf"), shape, "F16")
        model = texelrt.LanguageModel(path, backend=backend, strict=True, cache_dir="")
        for _ in range(2):  # the second prompt is mostly in the cache, and may need another plan
            _timed(step, PROMPT + FIRST)
    yield None
    _, record = _measured(step, tokens.size, passes)
    shortfall = gguf_files.shortfall(shape, "F16", ids, len(ids) - PROMPT)
    yield record | {"dispatches a token": model.stats.dispatches, "worst shortfall": shortfall}


def on_torch(sizes: Sizes, tokens: Array, passes: int, device: str) -> Iterator[Record | None]:
    import torch
    from transformers import DynamicCache, LlamaConfig, LlamaModel

    torch.set_grad_enabled(False)
    config = LlamaConfig(
        vocab_size=sizes.vocabulary,
        hidden_size=sizes.width,
        intermediate_size=sizes.hidden,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.shared_heads,
        rms_norm_eps=sizes.epsilon,
        rope_theta=sizes.theta,
        attn_implementation="sdpa",
    )
    with torch.device(device):
        network = LlamaModel(config).eval()
    weights = llama.seeded_weights(sizes).items()
    state = {name.removeprefix("model."): torch.from_numpy(x).to(device) for name, x in weights}
    network.load_state_dict(state, assign=True)
    ids, caches = torch.from_numpy(tokens).to(device), {}
    # cuDNN's attention builds a plan for each new length, which would be PyTorch at its worst.
    torch.backends.cuda.enable_cudnn_sdp(False)

    @torch.inference_mode()
    def step(start: int, end: int) -> Any:
        if not start:
            caches["past_key_values"] = DynamicCache()
        hidden = network(ids[:, start:end], use_cache=True, **caches).last_hidden_state
        logits = network.embed_tokens.weight @ hidden[0, -1]
        logits.argmax().item()
        return logits

    _timed(step, PROMPT + FIRST)
    yield None
    logits, record = _measured(step, tokens.size, passes)
    yield record | {"logits": torch.stack(logits).float().cpu().numpy()}


def main() -> int:
    parser = command.parser(__doc__)
    add = parser.add_argument
    add("--backend", default="vulkan")
    add("--torch-device", default="cuda", help="empty leaves PyTorch out")
    add("--tokens", type=int, default=128, help=f"after a prompt of {PROMPT}")
    add("--layers", type=int, default=Sizes.layers)
    add("--passes", type=int, default=3, help="the time is their median")
    args = parser.parse_args()
    sizes = Sizes(args.layers)
    tokens = np.random.default_rng(0).integers(0, sizes.vocabulary, (1, PROMPT + args.tokens))
    tasks = {"texelrt": partial(on_texelrt, sizes, tokens, args.passes, args.backend)}
    tasks["LanguageModel"] = partial(on_language_model, sizes, tokens, args.passes, args.backend)
    if args.torch_device:
        tasks["torch-eager"] = partial(on_torch, sizes, tokens, args.passes, args.torch_device)
    expected, *outcomes = measure_each(
        [partial(reference, sizes, tokens), *tasks.values()], 4, args.timeout
    )
    if isinstance(expected, Failure):
        print(f"onnxruntime: {expected.reason}", file=sys.stderr)
        return 1
    records = {}
    for name, outcome in zip(tasks, outcomes, strict=True):
        if isinstance(outcome, Failure):
            print(f"{name}: {outcome.reason}", file=sys.stderr)
        else:
            records[name] = {"tokens a second": 1e3 * args.tokens / outcome["ms"]}
            if "logits" in outcome:
                errors = map(relative_error, outcome.pop("logits"), expected)
                records[name]["worst error"] = max(errors)
            records[name] |= outcome
    rows = [
        [key, *(f"{record[key]:.4g}" if key in record else "" for record in records.values())]
        for key in dict.fromkeys(key for record in records.values() for key in record)
    ]
    print(table([[f"{args.tokens} tokens, f16", *records], *rows]))
    for (slower, faster), text in RATIOS.items():
        if slower in records and faster in records:
            print(text.format(records[slower]["ms"] / records[faster]["ms"]))
    command.write_json(args.json, records)
    wrong = not (
        records.keys() >= {"texelrt", "LanguageModel"}
        and records["texelrt"]["worst error"] <= ERROR_LIMITS["f16"]
        and records["LanguageModel"]["worst shortfall"] <= SHORTFALL_LIMIT
    )
    if wrong:
        print("\ntexelrt failed or missed its error limit")
    return int(wrong)


if __name__ == "__main__":
    sys.exit(main())
