"""Phi 3, 3.5 and 4. One matrix holds queries, keys and values, and one the gate with `up`."""

from texelrt.language.families.network import Layer, Network
from texelrt.language.layers import Cache, attend, heads, silu
from texelrt.language.parts import NAMES, Parts
from texelrt.tensors.tensor import Tensor


class Phi3(Network):
    names = {**NAMES, "self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"}
    defaults = {"rms_norm_eps": 1e-5}

    def layer(self, parts: Parts, at: int) -> Layer:
        c, block = self.config, f"blk.{at}"
        c.require("hidden_act", "silu", "swish")
        shared = c.shared_heads * c.head
        first_norm = parts.norm(f"{block}.attn_norm", c.width)
        query, key, value = parts.linears(
            f"{block}.attn_qkv", c.width, c.heads * c.head, shared, shared
        )
        output = parts.linear(f"{block}.attn_output", c.heads * c.head, c.width)
        second_norm = parts.norm(f"{block}.ffn_norm", c.width)
        gate, up = parts.linears(f"{block}.ffn_up", c.width, c.hidden, c.hidden)
        down = parts.linear(f"{block}.ffn_down", c.hidden, c.width)
        rotate, window = parts.rotary(), c.window(at)

        def run(x: Tensor, cache: Cache, start: int) -> Tensor:
            h = first_norm(x)
            q, k, v = (heads(project(h), c.head) for project in (query, key, value))
            x = x + output(attend(rotate(q, start), rotate(k, start), v, cache, start, window))
            h = second_norm(x)
            return x + down(silu(gate(h)) * up(h))

        return run
