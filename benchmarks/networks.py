"""The networks in PyTorch, with seeded weights that behave like trained ones.

Default initial weights make a comparison of outputs meaningless: they give outputs of zero,
outputs that ignore the input, or a chaotic network that no f16 runtime could get right.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks import diffusion, sequences, vision
from benchmarks.workloads import VOCABULARY, images


class MeanPooled(nn.Module):
    """BERT's token vectors averaged under the mask, as sentence embeddings are made."""

    def __init__(self, bert: Any) -> None:
        super().__init__()
        self.bert = bert

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor) -> Tensor:
        hidden = self.bert.embeddings(input_ids=input_ids, token_type_ids=token_type_ids)
        mask = attention_mask.to(hidden.dtype)
        # BertModel's own mask code reads values on the host, which a CUDA graph cannot hold.
        bias = (1.0 - mask.unsqueeze(1).unsqueeze(2)) * torch.finfo(hidden.dtype).min
        tokens: Tensor = self.bert.encoder(hidden, attention_mask=bias)[0]
        weights = mask.unsqueeze(2)
        return (tokens * weights).sum(1) / weights.sum(1)


def mobilenetv2() -> nn.Module:
    return _seed_convolutional(vision.mobilenetv2())


def resnet50() -> nn.Module:
    return _seed_convolutional(vision.resnet50())


def bert(width: int, layers: int) -> nn.Module:
    from transformers import BertConfig, BertModel

    sizes: dict[str, Any] = {
        "vocab_size": VOCABULARY,
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": 12,
    }
    config = BertConfig(**sizes, attn_implementation="eager")
    network = MeanPooled(BertModel(config, add_pooling_layer=False))
    _seed_normed(network)
    return network


def seeded(build: Callable[[], nn.Module]) -> nn.Module:
    # Every parameter is overwritten, so the slow default initialisation is skipped.
    with torch.device("meta"):
        network = build()
    for module in network.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(torch.empty(parameter.shape)))
    _seed_normed(network)
    return network


BUILDERS: dict[str, Callable[[], nn.Module]] = {
    "mobilenetv2": mobilenetv2,
    "resnet50": resnet50,
    "minilm": partial(bert, 384, 6),
    "bert": partial(bert, 768, 12),
    "vit": partial(seeded, vision.VisionTransformer),
    "convnext": partial(seeded, vision.convnext),
    "whisper": partial(seeded, sequences.WhisperEncoder),
    "llama": partial(seeded, sequences.Llama),
    "unet": partial(seeded, diffusion.UNet),
    "vae": partial(seeded, diffusion.vae_decoder),
    "lstm": partial(seeded, sequences.Recurrent),
}


def make(name: str) -> nn.Module:
    torch.manual_seed(0)
    with torch.no_grad():
        return BUILDERS[name]().eval().requires_grad_(False)


def _seed_convolutional(network: nn.Module) -> nn.Module:
    branch_ends = [m.branch[-1] for m in network.modules() if isinstance(m, vision.Residual)]
    for module in network.modules():
        if isinstance(module, nn.Linear):
            module.weight.normal_(0, module.in_features**-0.5)
            module.bias.normal_(0, 0.1)
        elif isinstance(module, nn.BatchNorm2d):
            # Small residual branches, and ReLUs that pass most of their inputs, keep rounding
            # errors from growing with depth.
            scale = 0.25 if module in branch_ends else 1.0
            module.weight.uniform_(0.6 * scale, 1.2 * scale)
            module.bias.uniform_(0.5, 1.5).mul_(0.1 if module in branch_ends else 1.0)
            module.momentum = 1.0
    # With a momentum of one, a single pass sets each batch norm's statistics.
    network.train()(torch.from_numpy(images(np.random.default_rng(0), 8)))
    return network


def _seed_normed(network: nn.Module) -> None:
    for name, parameter in network.named_parameters():
        if "bias" in name:
            parameter.normal_(0, 0.05)
        elif parameter.ndim == 1:
            parameter.uniform_(0.8, 1.2)
        elif "weight_ih" in name:
            # An LSTM's gates must open and shut, or its outputs are all near zero.
            parameter.normal_(0, 6 * parameter.shape[1] ** -0.5)
        elif "embedding" in name or "class_token" in name:
            parameter.normal_(0, 1.0 if "word" in name else 0.3)
        else:
            # Small residual branches keep the tokens from collapsing to one vector.
            ends_branch = any(part in name for part in ("out_proj", "narrow", "output.dense"))
            parameter.normal_(0, (0.5 if ends_branch else 1.0) * parameter[0].numel() ** -0.5)
