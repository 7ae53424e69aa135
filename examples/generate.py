"""Answers a question with SmolLM2-135M. The KV cache never leaves the device.

pip install ".[demo,torch]" transformers
python examples/generate.py "What is the capital of France?"

The first run takes a few minutes to export the model to smollm2.onnx (540 MB) in the current
folder.
"""

import sys
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import texelrt

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def export(path):
    """(new tokens, *cache) -> (the next token, *the longer cache)"""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32)

        def forward(self, ids, past):
            cache = DynamicCache(zip(past[::2], past[1::2], strict=True))
            logits = self.model(ids, past_key_values=cache, logits_to_keep=1).logits
            present = [part for layer in cache.layers for part in (layer.keys, layer.values)]
            return logits.argmax(-1), *present

    step = Step().eval()
    config = step.model.config
    shape = 1, config.num_key_value_heads, 5, config.head_dim
    past = [torch.zeros(shape) for _ in range(2 * config.num_hidden_layers)]
    sizes = {1: "new"}, [{2: "past"}] * len(past)
    example = torch.ones(1, 3, dtype=torch.int64), past
    torch.onnx.export(step, example, path, dynamic_shapes=sizes, verbose=False)


def generate(session, prompt, end, most=64):
    """Yields tokens. Each step reads one number back from the device."""
    inputs = session.get_inputs()
    names, kept = [port.name for port in inputs], [port.name for port in session.get_outputs()[1:]]
    ids = np.array([prompt])
    cache = [np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32) for port in inputs[1:]]
    for _ in range(most):
        feeds = dict(zip(names, [ids, *cache], strict=True))
        ids, *cache = session.run(None, feeds, on_device=kept)
        if ids.item() == end:
            return
        yield ids.item()


def main(question):
    path = Path("smollm2.onnx")
    if not path.exists():
        export(path)
    tokenizer, stream = Tokenizer.from_pretrained(REPOSITORY), DecodeStream()
    prompt = tokenizer.encode(CHAT.format(question)).ids
    with texelrt.InferenceSession(path, strict=True) as session:
        for token in generate(session, prompt, tokenizer.token_to_id("<|im_end|>")):
            print(stream.step(tokenizer, token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
