"""Tiny language models with random weights, as transformers saves them and as GGUF files."""

import json
import re

import gguf
import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import texelrt

VOCABULARY = 320
SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.2,
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
}


def network(family="llama", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **{**SIZES, **settings})
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for vector in (x for x in model.parameters() if x.ndim == 1):
        vector.data += torch.randn_like(vector) / 4  # norms and biases start all alike
    return model.eval().requires_grad_(False)


def logits_of(model, ids):
    return model(torch.tensor([list(ids)])).logits[0].numpy()


def greedy(model, ids, count):
    ids = list(ids)
    for _ in range(count):
        ids.append(int(logits_of(model, ids)[-1].argmax()))
    return ids[len(ids) - count :]


def some_ids(count, seed=0):
    return np.random.default_rng(seed).integers(0, VOCABULARY, count).tolist()


def load(source, **options):
    return texelrt.LanguageModel(source, **{"backend": "vulkan", "strict": True, **options})


def tokenizer():
    """Byte-level BPE. Few of its tokens are whole characters."""
    result = Tokenizer(models.BPE())
    result.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    result.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=SPECIALS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = "The user and the assistant talk about the weather, in 2024: it's été, 你好 and    more."
    result.train_from_iterator([text, text.upper()], trainer)
    return result


def save_folder(model, folder, words=None):
    model.save_pretrained(folder)
    if words:
        words.save(str(folder / "tokenizer.json"))
        config = {"chat_template": TEMPLATE, "eos_token": "<|im_end|>"}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def save_gguf(model, path, words=None, kind="F32", change=lambda writer: None, **splitting):
    """With the names, the order of rows and the offset norms that llama.cpp's converter gives."""
    config = model.config
    family = re.sub("_text$", "", config.model_type)
    writer = gguf.GGUFWriter(path, family, **splitting)
    _add_settings(writer, config)
    _add_tokenizer(writer, words)
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        data = parameter.numpy()
        if family == "llama" and re.search("[qk]_proj", name):
            size = config.head_dim // 2
            data = data.reshape(-1, 2, size, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
        if family == "gemma3" and "norm" in name:
            data = data + 1
        stored = gguf.GGMLQuantizationType[kind if data.ndim == 2 else "F32"]
        name = names.get_name(name, (".weight", ".bias"))
        writer.add_tensor(name, gguf.quants.quantize(data, stored), raw_dtype=stored)
    change(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_settings(writer, config):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    rotary = config.rope_parameters
    writer.add_rope_freq_base(rotary.get("full_attention", rotary)["rope_theta"])
    if getattr(config, "head_dim", None):
        writer.add_key_length(config.head_dim)
    if getattr(config, "sliding_window", None):
        writer.add_sliding_window(config.sliding_window)


def _add_tokenizer(writer, words):
    writer.add_tokenizer_model("gpt2" if words else "no_vocab")
    if words:
        tokens = list(map(words.id_to_token, range(words.get_vocab_size())))
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_list(tokens)
        writer.add_token_types([3 if token in SPECIALS else 1 for token in tokens])
        writer.add_token_merges(list(map(" ".join, json.loads(words.to_str())["model"]["merges"])))
        writer.add_eos_token_id(tokens.index("<|im_end|>"))
        writer.add_chat_template(TEMPLATE)
