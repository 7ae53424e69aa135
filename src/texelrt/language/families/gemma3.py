"""Gemma 3's text. Most layers see only a window, and each branch ends in a norm too."""

import math

import texelrt.numpy as xp
from texelrt.language.config import positive
from texelrt.language.families.network import Layer, Network
from texelrt.language.layers import Cache, Norm, attend, gelu, heads
from texelrt.language.parts import NAMES, Parts
from texelrt.tensors.tensor import Tensor

_LAYERS_OF_27B = 62


class Gemma3(Network):
    names = {
        **NAMES,
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }
    defaults = {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
    }

    def rms(self, parts: Parts, name: str, size: int) -> Norm:
        """Safetensors hold each scale less one."""
        return parts.norm(name, size, offset=0 if self.config.is_gguf else 1)

    def last_norm(self, parts: Parts) -> Norm:
        return self.rms(parts, "output_norm", self.config.width)

    def embed(self, ids: Tensor) -> Tensor:
        return super().embed(ids) * math.sqrt(self.config.width)

    def logits(self, states: Tensor) -> Tensor:
        logits, settings = super().logits(states), self.config.settings
        if not settings.get("final_logit_softcapping"):
            return logits
        cap = positive(settings, "final_logit_softcapping")
        return xp.tanh(logits / cap) * cap

    def scale(self) -> float:
        c = self.config
        if not c.is_gguf:
            return 1 / math.sqrt(positive(c.settings, "query_pre_attn_scalar", 256))
        # GGUF has no key for it, and only the largest model differs.
        return 1 / math.sqrt(c.width / c.heads if c.layers == _LAYERS_OF_27B else c.head)

    def layer(self, parts: Parts, at: int) -> Layer:
        c, block = self.config, f"blk.{at}"
        c.require("hidden_activation", "gelu_pytorch_tanh")
        first_norm = self.rms(parts, f"{block}.attn_norm", c.width)
        query = parts.linear(f"{block}.attn_q", c.width, c.heads * c.head)
        key = parts.linear(f"{block}.attn_k", c.width, c.shared_heads * c.head)
        value = parts.linear(f"{block}.attn_v", c.width, c.shared_heads * c.head)
        query_norm = self.rms(parts, f"{block}.attn_q_norm", c.head)
        key_norm = self.rms(parts, f"{block}.attn_k_norm", c.head)
        output = parts.linear(f"{block}.attn_output", c.heads * c.head, c.width)
        output_norm = self.rms(parts, f"{block}.post_attention_norm", c.width)
        second_norm = self.rms(parts, f"{block}.ffn_norm", c.width)
        gate = parts.linear(f"{block}.ffn_gate", c.width, c.hidden)
        up = parts.linear(f"{block}.ffn_up", c.width, c.hidden)
        down = parts.linear(f"{block}.ffn_down", c.hidden, c.width)
        down_norm = self.rms(parts, f"{block}.post_ffw_norm", c.width)
        window = c.window(at, (at + 1) % c.count("sliding_window_pattern", 6) > 0)
        rotate = parts.rotary("sliding_attention" if window else "full_attention")
        scale = self.scale()

        def run(x: Tensor, cache: Cache, start: int) -> Tensor:
            h = first_norm(x)
            q, k, v = (heads(project(h), c.head) for project in (query, key, value))
            q, k = rotate(query_norm(q), start), rotate(key_norm(k), start)
            x = x + output_norm(output(attend(q, k, v, cache, start, window, scale)))
            h = second_norm(x)
            return x + down_norm(down(gelu(gate(h)) * up(h)))

        return run
