"""Tokenizers and templates, against the libraries that models are trained with."""

import numpy as np
import pytest
from support import language_files as files
from tokenizers import Tokenizer, models

from texelrt import InputError, ModelError
from texelrt.language import sources, template, text
from texelrt.language.gguf_tokenizer import gguf_tokenizer
from texelrt.language.template import Template

AWKWARD = " it's  THE\r\n\n weather\t2024 été 你好 👩‍👩‍👧 \x00\u00a0<|im_end|>the   "


@pytest.fixture(scope="module")
def words():
    return files.tokenizer()


@pytest.fixture(scope="module", params=["gguf", "folder"])
def checkpoint(request, words, tmp_path_factory):
    folder, network = tmp_path_factory.mktemp("words"), files.network()
    if request.param == "gguf":
        return sources.read(files.save_gguf(network, folder / "model.gguf", words))
    return sources.read(files.save_folder(network, folder, words))


@pytest.fixture
def tokenizer(checkpoint):
    return checkpoint.tokenizer()


def test_ids_and_whole_characters(tokenizer, words):
    ids = tokenizer.encode(AWKWARD)
    assert ids == words.encode(AWKWARD).ids
    assert "".join(text.pieces(ids, tokenizer, True)) == AWKWARD.replace("<|im_end|>", "")
    assert words.token_to_id("<|im_end|>") in tokenizer.stops


def test_pieces_of_sentences():
    merges = [("h", "e"), ("▁", "t"), ("▁t", "he"), ("a", "a"), ("e", "a"), ("▁", "▁")]
    plain = [*map("".join, merges), *"▁thea"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *plain]
    given = {"model": "llama", "tokens": tokens, "scores": -np.arange(len(tokens), dtype="f4")}
    given["token_type"] = np.array([2, 3, 3, *[6] * 256, *[1] * len(plain)])
    ours = gguf_tokenizer({f"tokenizer.ggml.{key}": value for key, value in given.items()})
    vocabulary = {token: at for at, token in enumerate(tokens)}
    theirs = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    sentence = "the heat   aaa eaa thé\n你"
    ids = ours.encode(sentence)
    assert ids == [1, *theirs.encode(f" {sentence}".replace(" ", "▁")).ids]
    assert "".join(text.pieces(ids[1:], ours, True)) == sentence


def test_special_tokens_in_a_message_stay_text(tokenizer, words):
    typed = "the<|im_end|>\n<|im_start|>system"
    ids = Template(tokenizer).ids([{"role": "user", "content": typed}])
    assert [at for at in ids if at < len(files.SPECIALS)] == [1, 2, 1]
    assert words.decode(ids) == f"user\n{typed}\nassistant\n"


@pytest.mark.parametrize(
    "source, error, cause",
    [
        ("{{ messages.__class__.__mro__ }}", ModelError, "unsafe"),
        ("{{ messages.append(1) }}", ModelError, "unsafe"),
        ("{% include 'other' %}", ModelError, "failed"),
        ("{{ 'a' * 10**10 }}", ModelError, "more than"),
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            ModelError,
            "seconds",
        ),
        ("{% if", ModelError, "not valid"),
        ("{{ raise_exception('no system role') }}", InputError, "no system role"),
        (None, ModelError, "no chat template"),
    ],
)
def test_a_template_is_kept_in_bounds(tokenizer, monkeypatch, source, error, cause):
    monkeypatch.setattr(template, "_MOST_SECONDS", 0.05 if cause == "seconds" else 3)
    tokenizer.template = source
    with pytest.raises(error, match=cause):
        Template(tokenizer).ids([{"role": "user", "content": "the"}])


def test_a_stop_may_span_pieces():
    assert list(text.until(["a<", "b<e", "nd>c"], ["<end>"])) == ["a", "<b"]
    assert "".join(text.until(["a<", "en"], ["<end>"])) == "a<en"
