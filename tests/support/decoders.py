"""Small decoders, in the styles that onnxruntime's model builder gives to the hub's families."""

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper

from benchmarks import llama

SIZES = llama.Sizes(2, 128, 160, heads=4, shared_heads=2, vocabulary=48, positions=64)


@dataclass(frozen=True)
class Style:
    packed: bool = False  # one product for q, k and v, and one for the gate and what it scales
    biases: bool = False
    four_bits: bool = False
    rotary_nodes: bool = False
    head_norms: bool = False
    written_out: bool = False  # the rotary nodes, as PyTorch exports them


STYLES = {
    "llama": Style(),
    "phi3": Style(packed=True),
    "qwen2": Style(packed=True, biases=True, four_bits=True),
    "positions": Style(biases=True, rotary_nodes=True),
    "pytorch": Style(biases=True, rotary_nodes=True, written_out=True),
    "qwen3": Style(four_bits=True, rotary_nodes=True, head_norms=True),
}


class _Styled(llama.Builder):
    def __init__(self, style, dtype):
        super().__init__(SIZES, llama.seeded_weights(SIZES), dtype)
        self.style, self.random = style, np.random.default_rng(0)

    def ours(self, op_type, *inputs, **attributes):
        return self.node(op_type, *inputs, domain=llama.MICROSOFT, **attributes)

    def linear(self, x, *names):
        weight, name = np.vstack([self.weights[f"{name}.weight"] for name in names]), names[0]
        if self.style.four_bits:
            (rows, depth), scale = weight.shape, weight.std() / 4
            codes = self.random.integers(0, 256, (rows, depth // 32, 16), np.uint8)
            scales = self.random.uniform(0.5, 1, rows * depth // 32) * scale
            inputs = self.constant(name, codes), self.constant(f"{name}/scales", scales)
            y = self.ours("MatMulNBits", x, *inputs, K=depth, N=rows, bits=4, block_size=32)
        else:
            y = self.node("MatMul", x, self.constant(name, weight.T))
        if self.style.biases and "self_attn" in name and "o_proj" not in name:
            bias = self.random.standard_normal(len(weight))
            y = self.node("Add", y, self.constant(f"{name}/bias", bias))
        return y

    def head_norm(self, x, name):
        def reshaped(x, role, width):
            return self.node(
                "Reshape", x, self.constant(f"{name}/{role}", np.array([0, -1, width]))
            )

        gain = self.constant(f"{name}/gain", self.random.uniform(0.5, 1.5, SIZES.head))
        heads = reshaped(x, "apart", SIZES.head)
        y = self.node("SimplifiedLayerNormalization", heads, gain, epsilon=1e-6)
        return reshaped(y, "joined", len(self.weights[f"{name}.weight"]))

    def rotated(self, x, name):
        if not self.style.written_out:
            return self.ours("RotaryEmbedding", x, "position_ids", "cos", "sin")

        def integers(*values):
            return self.constant(f"{name}/{len(self.graph.initializer)}", np.array(values))

        def angles(table):
            rows = self.node("Unsqueeze", self.node("Gather", table, "position_ids"), integers(2))
            return self.node("Concat", rows, rows, axis=-1)

        x, half = self.node("Reshape", x, integers(0, 0, -1, SIZES.head)), SIZES.head // 2
        low, high = (
            self.node("Slice", x, integers(start), integers(start + half), integers(-1))
            for start in (0, half)
        )
        swapped = self.node("Concat", self.node("Neg", high), low, axis=-1)
        terms = self.node("Mul", x, angles("cos")), self.node("Mul", swapped, angles("sin"))
        return self.node("Reshape", self.node("Add", *terms), integers(0, 0, -1))

    def projections(self, x, name):
        names = [f"{name}.{part}_proj" for part in "qkv"]
        if self.style.packed:
            return [self.linear(x, *names), "", ""], True
        parts = [self.linear(x, name) for name in names]
        if self.style.head_norms:
            parts[:2] = map(self.head_norm, parts[:2], names)
        if self.style.rotary_nodes:
            parts[:2] = map(self.rotated, parts[:2], names)
        return parts, not self.style.rotary_nodes

    def mlp(self, x, name):
        if not self.style.packed:
            return super().mlp(x, name)
        both = self.linear(x, f"{name}.gate_proj", f"{name}.up_proj")
        gate, up = f"{name}/gate", f"{name}/up"
        self.node("Split", both, outputs=[gate, up], axis=-1, num_outputs=2)
        silu = self.node("Mul", gate, self.node("Sigmoid", gate))
        return self.linear(self.node("Mul", silu, up), f"{name}.down_proj")


def decoder(style, dtype=np.float32):
    model = _Styled(style, dtype).build()
    for past in model.graph.input[2:]:  # as newer builders leave it
        past.type.tensor_type.shape.dim[3].dim_param = "channels"
    if style.rotary_nodes:
        port = helper.make_tensor_value_info("position_ids", TensorProto.INT64, ["batch", "length"])
        model.graph.input.append(port)
    return model
