"""SmolLM2 with its real weights, against transformers and, if it is on the PATH, llama.cpp."""

import json
import re
import shutil
import subprocess
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from support.language_files import load, save_gguf
from support.language_tools import SMOLLM2
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = pytest.mark.models
PROSE = " ".join(topics["objects"].split())  # from the manual of Python
AWKWARD = (
    " I'M  sure\r\n\n\tit's 1234567.89 été e\u0301 你好 👩‍👩‍👧 <|im_end|>x\u00a0\u2003½ $+<|   "
)


@pytest.fixture(scope="module")
def reference():
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    return model.requires_grad_(False), AutoTokenizer.from_pretrained(SMOLLM2)


def test_safetensors_give_transformers_greedy_tokens(reference):
    network, tokenizer = reference
    messages = []
    with load(f"hf://{SMOLLM2}") as model:
        assert model.tokenize(AWKWARD) == tokenizer.encode(AWKWARD)
        for question in ("What is the capital of France?", "Tell me of its history."):
            messages.append({"role": "user", "content": question})
            given = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
            )
            ids = network.generate(**given, do_sample=False, max_new_tokens=32)
            want = tokenizer.decode(ids[0, given.input_ids.shape[1] :], skip_special_tokens=True)
            assert "".join(model.chat(messages, temperature=0, max_tokens=32)) == want
            messages.append({"role": "assistant", "content": want})
        assert model.usage.cached_tokens > 40


def llama(program, *arguments):
    line = [f"llama-{program}", *map(str, arguments)]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    return done.stdout, done.stderr


@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="llama.cpp is not on the PATH")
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
    assert np.exp(np.mean(losses)) == pytest.approx(want, rel=0.01)
