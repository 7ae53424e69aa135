"""Gives a family its weights as layers, by GGUF's names, and checks their shapes."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping

import numpy as np

from texelrt.errors import ModelError, UnsupportedError
from texelrt.language import rotary
from texelrt.language.checkpoint import FLOATS, Weight
from texelrt.language.config import Config
from texelrt.language.layers import Linear, Norm, Rotary
from texelrt.primitives.types import Array

# GGUF's name for each of transformers'.
NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_NAME = re.compile(r"(?:(?:language_)?model\.)*(?:layers\.(\d+)\.)?(.+)\.(weight|bias)")
_NOT_NEEDED = re.compile(r"vision_tower\.|multi_modal_projector\.|\.inv_freq$")


def renamed(weights: Mapping[str, Weight], names: Mapping[str, str]) -> dict[str, Weight]:
    def rename(name: str) -> str:
        found = _NAME.fullmatch(name)
        if not found or found[2] not in names:
            return name
        return f"{f'blk.{found[1]}.' if found[1] else ''}{names[found[2]]}.{found[3]}"

    return {rename(name): x for name, x in weights.items() if not _NOT_NEEDED.search(name)}


class Parts:
    def __init__(self, config: Config, weights: Mapping[str, Weight]) -> None:
        self.config, self.weights, self._left = config, weights, set(weights)
        self._rotaries: dict[str, Rotary] = {}

    def weight(self, name: str, *shape: int) -> Weight:
        if name not in self.weights:
            raise ModelError(f"the model lacks the weight {name!r}")
        if self.weights[name].shape != shape:
            raise ModelError(
                f"the weight {name!r} has the shape {list(self.weights[name].shape)}, but the "
                f"model's settings call for {list(shape)}"
            )
        self._left.discard(name)
        return self.weights[name]

    def vector(self, name: str, size: int) -> Array:
        weight = self.weight(name, size)
        if weight.kind not in FLOATS:
            raise UnsupportedError(f"the vector {name!r} must be of floats, not {weight.kind}")
        return weight.data.astype(np.float32)

    def linear(self, name: str, inputs: int, outputs: int) -> Linear:
        """With its bias, if the file has one."""
        bias = self.vector(f"{name}.bias", outputs) if f"{name}.bias" in self.weights else None
        return Linear(self.weight(f"{name}.weight", outputs, inputs), bias)

    def linears(self, name: str, inputs: int, *outputs: int) -> list[Linear]:
        """Several that the file holds as one."""
        whole, found = self.linear(name, inputs, sum(outputs)), []
        for size, end in zip(outputs, itertools.accumulate(outputs), strict=True):
            rows = slice(end - size, end)
            weight = Weight(whole.weight.kind, (size, inputs), whole.weight.data[rows])
            found.append(Linear(weight, None if whole.bias is None else whole.bias[rows]))
        return found

    def norm(self, name: str, size: int, offset: float = 0) -> Norm:
        return Norm(self.vector(f"{name}.weight", size) + offset, self.config.epsilon)

    def rotary(self, kind: str = "full_attention", interleaved: bool = False) -> Rotary:
        """The layers of one kind share their tables."""
        if kind not in self._rotaries:
            tables = rotary.tables(self.config, rotary.rule_of(self.config, kind))
            self._rotaries[kind] = Rotary(*tables, interleaved)
        return self._rotaries[kind]

    def check_all_used(self) -> None:
        """A weight that is left over means that the model is not what its family's code does."""
        if self._left:
            raise UnsupportedError(
                f"the model has {len(self._left)} weights that its family does not use, such as "
                f"{min(self._left)!r}"
            )
