"""Generating and chatting, on one tiny model."""

import io
import itertools
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import language_files as files
from support.language_files import greedy, load, some_ids

import texelrt
from texelrt import InputError, OptionError
from texelrt.backends.vulkan.gpu import Queue
from texelrt.cli import main
from texelrt.language.sampling import Sampler, choose

CONTEXT = 96
QUESTION = {"role": "user", "content": "the weather"}
WRITTEN = "<|im_start|>user\nthe weather<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def reference():
    return files.network(num_hidden_layers=1)


@pytest.fixture(scope="module")
def words():
    return files.tokenizer()


@pytest.fixture(scope="module")
def model(reference, words, tmp_path_factory):
    path = files.save_gguf(reference, tmp_path_factory.mktemp("model") / "tiny.gguf", words)
    with load(path, context=CONTEXT) as model:
        yield model


@pytest.fixture(scope="module")
def continued(reference, words):
    """What transformers and tokenizers make of a text."""

    def text_after(text, count):
        return words.decode(greedy(reference, words.encode(text).ids, count)).rstrip("\ufffd")

    return text_after


def text_of(pieces):
    return "".join(pieces).rstrip("\ufffd")


def test_a_token_is_one_submit(model, continued):
    pieces = model.generate(WRITTEN, temperature=0, max_tokens=12)
    assert text_of(pieces) == continued(WRITTEN, 12)
    before = model.stats
    list(model.generate(WRITTEN[:-3], temperature=0, max_tokens=12))
    assert model.stats.submits - before.submits == model.usage.tokens == 12
    assert model.stats.shaders_compiled == before.shaders_compiled


def test_a_later_turn_reuses_the_cache(model, words, continued):
    assert text_of(model.chat([QUESTION], temperature=0, max_tokens=4)) == continued(WRITTEN, 4)
    turns = [QUESTION, {"role": "assistant", "content": "talk"}, QUESTION]
    want = continued(f"{WRITTEN}talk<|im_end|>\n{WRITTEN}", 4)
    assert text_of(model.chat(turns, temperature=0, max_tokens=4)) == want
    assert model.usage.cached_tokens >= len(words.encode(WRITTEN).ids)


def test_answers_that_overlap_do_not_mix(model, continued):
    prompts = WRITTEN, "it's the user and the assistant in 2024"
    both = itertools.zip_longest(
        *(model.generate(x, temperature=0, max_tokens=6) for x in prompts), fillvalue=""
    )
    want = [continued(x, 6) for x in prompts]
    assert list(map(text_of, zip(*both, strict=True))) == want
    with ThreadPoolExecutor(2) as pool:
        answers = pool.map(
            lambda x: text_of(model.generate(x, temperature=0, max_tokens=6)), prompts
        )
        assert list(answers) == want


def test_an_interrupted_run_spoils_no_later_one(model, continued, monkeypatch):
    def interrupted(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    run, pieces = Queue.run, model.generate(WRITTEN, temperature=0)
    next(pieces)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Queue, "run", interrupted)
        next(pieces)
    assert text_of(model.generate(WRITTEN, temperature=0, max_tokens=5)) == continued(WRITTEN, 5)


def test_stops(model, reference, words, continued):
    whole = continued(WRITTEN, 12)
    stop, ids = whole[5:8], greedy(reference, words.encode(WRITTEN).ids, 3)
    got = "".join(model.generate(WRITTEN, temperature=0, stop=["never", stop]))
    assert got == whole[: whole.index(stop)]
    list(model.generate(WRITTEN, temperature=0, stop=ids[2]))
    assert model.usage.tokens == ids.index(ids[2]) + 1
    assert not list(model.generate(WRITTEN, max_tokens=0))
    with pytest.warns(UserWarning, match=f"context of {CONTEXT} is full"):
        list(model.generate(words.encode(WRITTEN).ids[:1] * CONTEXT, temperature=0))


def test_the_same_seed_gives_the_same_text(model):
    texts = ["".join(model.chat([QUESTION], seed=seed, max_tokens=10)) for seed in (1, 2, 1)]
    assert texts[0] == texts[2] != texts[1]


def chances_of(logits, seen, temperature, top_k=0, top_p=1, min_p=0, repeat_penalty=1):
    logits = logits.astype(np.float64)
    logits[seen] *= repeat_penalty ** -np.sign(logits[seen])
    order = np.argsort(-logits)[: top_k or None]
    plain = np.exp(logits[order]) / np.exp(logits[order]).sum()
    kept = order[(plain.cumsum() - plain < top_p) & (plain >= min_p * plain[0])]
    chances = np.zeros_like(logits)
    chances[kept] = np.exp(logits[kept] / temperature)
    return chances / chances.sum()


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 2, "top_k": 9, "top_p": 0.8, "repeat_penalty": 3},
        {"temperature": 0.7, "min_p": 0.2},
    ],
)
def test_tokens_are_drawn_by_their_chances(options):
    logits = np.random.default_rng(0).normal(0, 1.5, 50).astype(np.float32)
    seen, count = [int(logits.argmax()), int(logits.argmin())], 400
    want, sampler = chances_of(logits, seen, **options), Sampler(seed=0, **options)
    with texelrt.jit(choose, backend="vulkan", strict=True) as draw:
        tokens = [draw.numpy(logits, *sampler.arguments(seen)) for _ in range(count)]
        assert draw.numpy(logits * np.nan, *sampler.arguments(seen)) == -1
    got = np.bincount(tokens, minlength=50) / count
    assert (abs(got - want) <= 4 * np.sqrt(want * (1 - want) / count)).all()


@pytest.mark.parametrize(
    "call, error, cause",
    [
        (lambda m: m.generate(some_ids(100)), InputError, f"100 tokens, .* holds {CONTEXT}"),
        (lambda m: m.generate(""), InputError, "no tokens"),
        (lambda m: m.generate("a\ud800"), InputError, "not Unicode"),
        (lambda m: m.logits([1, 320]), InputError, "320 is not among"),
        (lambda m: m.logits([[1, 2]]), InputError, "one list of integers"),
        (lambda m: m.chat("hello"), InputError, "messages are a list"),
        (lambda m: m.chat([{"role": "user"}]), InputError, "each with a text"),
        (lambda m: m.generate("a", temperature=-1), OptionError, "temperature"),
        (lambda m: m.generate("a", top_p=float("nan")), OptionError, "top_p"),
        (lambda m: m.generate("a", max_tokens=1.5), OptionError, "max_tokens is an integer"),
        (lambda m: m.generate("a", max_new_tokens=1), OptionError, "'max_tokens'"),
        (lambda m: m.generate("a", stop=""), OptionError, "not empty"),
    ],
)
def test_a_wrong_call_names_the_cause(model, call, error, cause):
    with pytest.raises(error, match=cause):
        call(model)


@pytest.fixture
def chat(model, monkeypatch, capsys):
    """Runs `texelrt chat` on the open model, with what is typed or piped."""

    def run(text, *arguments, terminal=False):
        stdin = io.TextIOWrapper(io.BytesIO(text.encode()))
        stdin.isatty = lambda: terminal
        monkeypatch.setattr(sys, "stdin", stdin)
        monkeypatch.setattr(texelrt, "LanguageModel", lambda *_, **__: model)
        monkeypatch.setattr(model, "close", lambda: None)
        with pytest.raises(SystemExit) as end:
            main(["chat", *arguments, "--temperature", "0", "--max-tokens", "6"])
        return end.value.code, *capsys.readouterr()

    return run


def test_the_command_takes_a_pipe_and_a_system_prompt(chat, continued):
    status, out, err = chat("the weather\n", "tiny.gguf", "--system", "talk")
    assert not status and "tokens/s" in err
    assert text_of(out[:-1]) == continued(f"<|im_start|>system\ntalk<|im_end|>\n{WRITTEN}", 6)
    status, _, err = chat("the weather")
    assert status and "SmolLM2" in err


def test_ctrl_c_stops_an_answer_and_the_chat_goes_on(chat, model, monkeypatch):
    asked, answer = [], model.chat

    def interrupted(messages, **options):
        asked.append(messages)
        for at, piece in enumerate(answer(messages, **options)):
            if at == len(asked) == 1:
                signal.raise_signal(signal.SIGINT)
            yield piece

    monkeypatch.setattr(model, "chat", interrupted)
    status, _, _ = chat("the weather\nmore\n/clear\ntalk\n", "tiny.gguf", terminal=True)
    first = next(answer([QUESTION], temperature=0))
    assert not status and list(map(len, asked)) == [1, 3, 1]
    assert asked[1][1] == {"role": "assistant", "content": first}


def test_a_second_opening_plans_nothing_until_the_file_changes(tmp_path):
    path, ids = tmp_path / "tiny.gguf", some_ids(5)

    def plans_built(network):
        with load(path, context=CONTEXT, cache_dir=tmp_path / "cache") as model:
            assert list(model.generate(ids, max_tokens=3, temperature=0)) == greedy(network, ids, 3)
            return model._decoder.step.stats.plans_built

    network = files.network(num_hidden_layers=2)
    files.save_gguf(network, path)
    assert [plans_built(network) for _ in range(2)] == [2, 0]
    network.model.norm.weight.data *= -1
    files.save_gguf(network, path)
    assert plans_built(network) == 2
