"""SmolLM2 with its real weights, against transformers and, if it is on the PATH, llama.cpp."""

import json
import re
import shutil
import subprocess
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from support.language_files import load, network, save_gguf
from support.language_tools import SMOLLM2
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = pytest.mark.models
needs_llama = pytest.mark.skipif(not shutil.which("llama-quantize"), reason="it needs llama.cpp")
PROSE = " ".join(topics["objects"].split())  # from the manual of Python
AWKWARD = (
    " I'M  sure\r\n\n\tit's 1234567.89 été e\u0301 你好 👩‍👩‍👧 <|im_end|>x\u00a0\u2003½ $+<|   "
)


@pytest.fixture(scope="module")
def reference():
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    return model.requires_grad_(False), AutoTokenizer.from_pretrained(SMOLLM2)


def test_safetensors_give_transformers_greedy_tokens(reference):
    theirs, tokenizer = reference
    messages = []
    with load(f"hf://{SMOLLM2}") as model:
        assert model.tokenize(AWKWARD) == tokenizer.encode(AWKWARD)
        for question in ("What is the capital of France?", "Tell me of its history."):
            messages.append({"role": "user", "content": question})
            given = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
            )
            ids = theirs.generate(**given, do_sample=False, max_new_tokens=32)
            want = tokenizer.decode(ids[0, given.input_ids.shape[1] :], skip_special_tokens=True)
            assert "".join(model.chat(messages, temperature=0, max_tokens=32)) == want
            messages.append({"role": "assistant", "content": want})
        assert model.usage.cached_tokens > 40


def llama(program, *arguments):
    line = [f"llama-{program}", *map(str, arguments)]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    return done.stdout, done.stderr


@needs_llama
def test_a_q4_k_m_file_gives_llama_cpps_ids_and_perplexity(reference, tmp_path):
    def as_smollm(writer):
        writer.add_tokenizer_pre("smollm")
        writer.add_bos_token_id(1)

    wide, path, text = tmp_path / "f16.gguf", tmp_path / "q4.gguf", tmp_path / "text"
    save_gguf(reference[0], wide, reference[1].backend_tokenizer, "F16", as_smollm)
    llama("quantize", wide, path, "Q4_K_M")
    with load(path) as model:
        text.write_bytes(AWKWARD.encode())
        printed, _ = llama("tokenize", "-m", path, "-f", text, "--ids", "--no-escape")
        assert model.tokenize(AWKWARD) == json.loads(printed)
        text.write_text(PROSE)
        printed = llama("perplexity", "-m", path, "-f", text, "-c", 128, "-b", 128, "--chunks", 2)
        losses = []
        for ids in np.reshape(model.tokenize(PROSE)[:256], (2, 128)):
            logits = torch.from_numpy(model.logits(ids)[64:-1])  # it scores each second half
            losses.append(torch.nn.functional.cross_entropy(logits, torch.from_numpy(ids[65:])))
    want = float(re.search(r"PPL = ([\d.]+)", "".join(printed))[1])
    print(f"perplexity {np.exp(np.mean(losses)):.3f}; llama.cpp's is {want}")
    assert np.exp(np.mean(losses)) == pytest.approx(want, rel=0.01)


def sentence_pieces(writer, words):
    """The same words as SentencePiece has them, with a token for each byte."""
    texts = {words.decode([at]).replace(" ", "▁"): None for at in range(20, 20000)}
    plain = [text for text in texts if text and text.isprintable() and "\ufffd" not in text]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *plain]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types([2, 3, 3] + [6] * 256 + [1] * len(plain))
    writer.add_token_scores([-float(at // 3) for at in range(len(tokens))])


@needs_llama
@pytest.mark.parametrize(
    "style", ["default", "gpt-2", "gpt-4o", "llama-bpe", "qwen2", "tekken", "sentences"]
)
def test_each_way_to_cut_words_gives_llama_cpps_ids(style, reference, tmp_path):
    def change(writer):
        writer.add_bos_token_id(1)
        if style == "sentences":
            writer.add_eos_token_id(2)
            sentence_pieces(writer, words)
        else:
            writer.add_tokenizer_pre(style)

    words, text = reference[1].backend_tokenizer, tmp_path / "text"
    given = None if style == "sentences" else words
    path = save_gguf(network(), tmp_path / "model.gguf", given, change=change)
    sample = f"{AWKWARD}</s> CamelCase's URLs/\n/ we'LL x=a+b*(c^2) {PROSE[:2000]}"
    text.write_bytes(sample.encode())
    printed, _ = llama("tokenize", "-m", path, "-f", text, "--ids", "--no-escape")
    with load(path) as model:
        assert model.tokenize(sample) == json.loads(printed)
