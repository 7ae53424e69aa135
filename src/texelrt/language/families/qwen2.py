"""Qwen 2 and 2.5. Their queries, keys and values have biases."""

from texelrt.language.families.network import Layer, Network
from texelrt.language.layers import Cache, attend, heads, silu
from texelrt.language.parts import Parts
from texelrt.tensors.tensor import Tensor


class Qwen2(Network):
    defaults = {"rms_norm_eps": 1e-6}

    def window(self, at: int) -> int | None:
        c = self.config
        if not c.settings.get("use_sliding_window"):
            return None
        first = c.settings.get("max_window_layers", 28) and c.count("max_window_layers", 28)
        return c.window(at, at >= (first or 0))

    def layer(self, parts: Parts, at: int) -> Layer:
        c, block = self.config, f"blk.{at}"
        c.require("hidden_act", "silu", "swish")
        first_norm = parts.norm(f"{block}.attn_norm", c.width)
        query = parts.linear(f"{block}.attn_q", c.width, c.heads * c.head)
        key = parts.linear(f"{block}.attn_k", c.width, c.shared_heads * c.head)
        value = parts.linear(f"{block}.attn_v", c.width, c.shared_heads * c.head)
        output = parts.linear(f"{block}.attn_output", c.heads * c.head, c.width)
        second_norm = parts.norm(f"{block}.ffn_norm", c.width)
        gate = parts.linear(f"{block}.ffn_gate", c.width, c.hidden)
        up = parts.linear(f"{block}.ffn_up", c.width, c.hidden)
        down = parts.linear(f"{block}.ffn_down", c.hidden, c.width)
        rotate, window = parts.rotary(), self.window(at)

        def run(x: Tensor, cache: Cache, start: int) -> Tensor:
            h = first_norm(x)
            q, k, v = (heads(project(h), c.head) for project in (query, key, value))
            x = x + output(attend(rotate(q, start), rotate(k, start), v, cache, start, window))
            h = second_norm(x)
            return x + down(silu(gate(h)) * up(h))

        return run
