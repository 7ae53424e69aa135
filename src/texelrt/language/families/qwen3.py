"""Qwen 3, without experts. Each head's queries and keys are normalized."""

from texelrt.language.families.network import Layer
from texelrt.language.families.qwen2 import Qwen2
from texelrt.language.layers import Cache, attend, heads, silu
from texelrt.language.parts import Parts
from texelrt.tensors.tensor import Tensor


class Qwen3(Qwen2):
    def layer(self, parts: Parts, at: int) -> Layer:
        c, block = self.config, f"blk.{at}"
        c.require("hidden_act", "silu", "swish")
        first_norm = parts.norm(f"{block}.attn_norm", c.width)
        query = parts.linear(f"{block}.attn_q", c.width, c.heads * c.head)
        key = parts.linear(f"{block}.attn_k", c.width, c.shared_heads * c.head)
        value = parts.linear(f"{block}.attn_v", c.width, c.shared_heads * c.head)
        query_norm = parts.norm(f"{block}.attn_q_norm", c.head)
        key_norm = parts.norm(f"{block}.attn_k_norm", c.head)
        output = parts.linear(f"{block}.attn_output", c.heads * c.head, c.width)
        second_norm = parts.norm(f"{block}.ffn_norm", c.width)
        gate = parts.linear(f"{block}.ffn_gate", c.width, c.hidden)
        up = parts.linear(f"{block}.ffn_up", c.width, c.hidden)
        down = parts.linear(f"{block}.ffn_down", c.hidden, c.width)
        rotate, window = parts.rotary(), self.window(at)

        def run(x: Tensor, cache: Cache, start: int) -> Tensor:
            h = first_norm(x)
            q, k, v = (heads(project(h), c.head) for project in (query, key, value))
            q, k = rotate(query_norm(q), start), rotate(key_norm(k), start)
            x = x + output(attend(q, k, v, cache, start, window))
            h = second_norm(x)
            return x + down(silu(gate(h)) * up(h))

        return run
