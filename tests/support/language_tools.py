"""Exports pretrained models once, into the user's cache folder, and decodes with them."""

import functools
import os
import warnings

import numpy as np
import onnx
import onnxruntime
import platformdirs

GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAN_T5 = "google/flan-t5-small"


def cached(write):
    """Turns `write(path)` into a function that gives the path."""

    @functools.wraps(write)
    def find():
        path = platformdirs.user_cache_path("texelrt-tests") / f"{write.__name__}.onnx"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(f".{os.getpid()}")
            with warnings.catch_warnings(action="ignore"):
                write(str(partial))
            partial.replace(path)
        return path

    return find


def _export_decoder(name, path):
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    class Flat(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

        def forward(self, ids, mask, positions, *past):
            cache = DynamicCache()
            for at in range(len(past) // 2):
                cache.update(*past[2 * at : 2 * at + 2], at)
            output = self.network(
                ids, attention_mask=mask, position_ids=positions, past_key_values=cache
            )
            return output.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    flat = Flat().eval().requires_grad_(False)
    config = flat.network.config
    parts = [f"{at}.{x}" for at in range(config.num_hidden_layers) for x in ("key", "value")]
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    shape = 2, heads, 4, config.hidden_size // config.num_attention_heads
    ids = torch.ones(2, 3, dtype=torch.int64)
    inputs = {
        "input_ids": {0: "batch", 1: "length"},
        "attention_mask": {0: "batch", 1: "total"},
        "position_ids": {0: "batch", 1: "length"},
        **{f"past_key_values.{part}": {0: "batch", 2: "past"} for part in parts},
    }
    outputs = {"logits": inputs["input_ids"]}
    outputs |= {f"present.{part}": {0: "batch", 2: "total"} for part in parts}
    example = ids, torch.ones(2, 7, dtype=torch.int64), ids.cumsum(1) + 3
    torch.onnx.export(
        flat,
        (*example, *(torch.zeros(shape) for _ in parts)),
        path,
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_axes=inputs | outputs,
        opset_version=17,
        dynamo=False,
    )


@cached
def gpt2(path):
    _export_decoder(GPT2, path)


@cached
def smollm2(path):
    _export_decoder(SMOLLM2, path)


@cached
def smollm2_fused(path):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    from benchmarks import llama

    state = load_file(hf_hub_download(SMOLLM2, "model.safetensors"))
    weights = {name: value.float().numpy() for name, value in state.items()}
    onnx.save(llama.to_onnx(llama.Sizes(), weights, np.float32), path, "protobuf")


@cached
def smollm2_4bit(path):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(smollm2_fused()), block_size=32, is_symmetric=True)
    quantizer.process()
    onnx.save(quantizer.model.model, path, "protobuf")


@cached
def resnet50(path):
    import torch
    from transformers import AutoModelForImageClassification

    network = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    torch.onnx.export(
        network,
        (torch.zeros(1, 3, 224, 224),),
        path,
        input_names=["image"],
        dynamic_axes={"image": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )


def oracle(path):
    """On one thread, since idle ones spin and starve a software driver."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def tokenizer(name):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    return Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))


def greedy(session, prompt, **options):
    """Yields each next token with its logits. The session may be onnxruntime's or ours."""
    ports = {port.name: port.shape for port in session.get_inputs()}
    cache = {
        name: np.zeros((1, shape[1], 0, shape[3]), np.float32)
        for name, shape in ports.items()
        if name.startswith("past")
    }
    ids, total = prompt, len(prompt)
    while True:
        feeds = {
            "input_ids": np.array([ids]),
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(total - len(ids), total)[None],
        }
        feeds = {name: value for name, value in feeds.items() if name in ports}
        logits, *present = session.run(None, feeds | cache, **options)
        cache = dict(zip(cache, present, strict=True))
        ids, total = [int(logits[0, -1].argmax())], total + 1
        yield ids[0], logits[0, -1]


@cached
def flan_t5_encoder(path):
    import torch

    ids = torch.ones(2, 5, dtype=torch.int64)
    axes = {"ids": {0: "batch", 1: "length"}}
    network = flan_t5()
    torch.onnx.export(network, (ids,), path, input_names=["ids"], dynamic_axes=axes, dynamo=False)


def flan_t5():
    from transformers import T5EncoderModel

    return T5EncoderModel.from_pretrained(FLAN_T5).eval().requires_grad_(False)
