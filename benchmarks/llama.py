"""SmolLM2's architecture as an ONNX graph with a KV cache, in the ops that the hub's copies use."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks.workloads import Array

EMBEDDING = "model.embed_tokens.weight"
MICROSOFT = "com.microsoft"


@dataclass(frozen=True)
class Sizes:
    """The defaults are SmolLM2-135M's."""

    layers: int = 30
    width: int = 576
    hidden: int = 1536
    heads: int = 9
    shared_heads: int = 3
    vocabulary: int = 49152
    positions: int = 8192
    theta: float = 100000.0
    epsilon: float = 1e-5

    @property
    def head(self) -> int:
        return self.width // self.heads


def seeded_weights(sizes: Sizes) -> dict[str, Array]:
    """Halves, under transformers' names. Small residual branches keep the tokens apart."""
    width, shared = sizes.width, sizes.shared_heads * sizes.head
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (shared, width),
        "self_attn.v_proj": (shared, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (sizes.hidden, width),
        "mlp.up_proj": (sizes.hidden, width),
        "mlp.down_proj": (width, sizes.hidden),
    }
    shapes = {EMBEDDING: (sizes.vocabulary, width), "model.norm.weight": (width,)}
    for at in range(sizes.layers):
        shapes |= {f"model.layers.{at}.{name}.weight": shape for name, shape in layer.items()}

    def draw(seed: int, name: str) -> Array:
        shape = shapes[name]
        values = np.random.default_rng(seed).standard_normal(shape, np.float32)
        if len(shape) == 1:
            return (1 + values / 10).astype(np.float16)
        gain = 12 if name == EMBEDDING else 0.3 if "o_proj" in name or "down" in name else 1
        return (values * (gain * shape[1] ** -0.5)).astype(np.float16)

    with ThreadPoolExecutor() as pool:
        return dict(zip(shapes, pool.map(draw, range(len(shapes)), shapes), strict=True))


class Builder:
    def __init__(self, sizes: Sizes, weights: Mapping[str, Array], dtype: Any) -> None:
        self.sizes, self.weights, self.dtype = sizes, weights, dtype
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid(MICROSOFT, 1)]
        self.model = onnx.ModelProto(ir_version=10, opset_import=opsets)
        self.graph = self.model.graph
        self.graph.name = "llama"

    def constant(self, name: str, value: Array) -> str:
        value = value.astype(self.dtype, copy=False) if value.dtype.kind == "f" else value
        self.graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    def node(self, op_type: str, *inputs: str, outputs: Any = (), **attributes: Any) -> str:
        name = f"{op_type}{len(self.graph.node)}"
        outputs = outputs or [name]
        self.graph.node.append(helper.make_node(op_type, inputs, outputs, name, **attributes))
        return str(outputs[0])

    def linear(self, x: str, name: str) -> str:
        return self.node("MatMul", x, self.constant(name, self.weights[f"{name}.weight"].T))

    def norm(self, x: str, branch: str | None, name: str) -> tuple[str, str]:
        """The norm of `x + branch`, and that sum."""
        gain, epsilon = self.constant(name, self.weights[f"{name}.weight"]), self.sizes.epsilon
        if branch is None:
            return self.node("SimplifiedLayerNormalization", x, gain, epsilon=epsilon), x
        outputs = [f"{name}/y", "", "", f"{name}/sum"]
        options = {"outputs": outputs, "epsilon": epsilon, "domain": MICROSOFT}
        return self.node("SkipSimplifiedLayerNormalization", x, branch, gain, **options), outputs[3]

    def projections(self, x: str, name: str) -> tuple[list[str], bool]:
        """Queries, keys and values, and whether they are yet to be rotated."""
        return [self.linear(x, f"{name}.{part}_proj") for part in "qkv"], True

    def attention(self, x: str, at: int) -> str:
        sizes, name = self.sizes, f"model.layers.{at}.self_attn"
        element = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        sides = ("past_key_values", self.graph.input), ("present", self.graph.output)
        for side, ports in sides:
            shape = ["batch", sizes.shared_heads, f"{side}_length", sizes.head]
            for part in ("key", "value"):
                ports.append(helper.make_tensor_value_info(f"{side}.{at}.{part}", element, shape))
        past, present = ([port.name for port in ports[-2:]] for _, ports in sides)
        parts, rotates = self.projections(x, name)
        y = self.node(
            "GroupQueryAttention",
            *parts,
            *past,
            *("last_places", "total", "cos", "sin"),
            outputs=[name, *present],
            domain=MICROSOFT,
            num_heads=sizes.heads,
            kv_num_heads=sizes.shared_heads,
            do_rotary=int(rotates),
        )
        return self.linear(y, f"{name}.o_proj")

    def mlp(self, x: str, name: str) -> str:
        gate, up = (self.linear(x, f"{name}.{part}_proj") for part in ("gate", "up"))
        silu = self.node("Mul", gate, self.node("Sigmoid", gate))
        return self.linear(self.node("Mul", silu, up), f"{name}.down_proj")

    def places(self) -> None:
        sizes, one = self.sizes, self.constant("one", np.array([1]))
        speeds = sizes.theta ** -np.arange(0, 1, 2 / sizes.head)
        angles = np.outer(np.arange(sizes.positions), speeds)
        self.constant("cos", np.cos(angles))
        self.constant("sin", np.sin(angles))
        last = self.node("Sub", self.node("ReduceSum", "attention_mask", one, keepdims=0), one)
        self.node("Cast", last, outputs=["last_places"], to=TensorProto.INT32)
        total = self.node("Shape", "attention_mask", start=1)
        self.node("Cast", total, outputs=["total"], to=TensorProto.INT32)

    def build(self) -> onnx.ModelProto:
        sizes, graph, port = self.sizes, self.graph, helper.make_tensor_value_info
        graph.input.append(port("input_ids", TensorProto.INT64, ["batch", "length"]))
        graph.input.append(port("attention_mask", TensorProto.INT64, ["batch", "present_length"]))
        graph.output.append(
            port("logits", TensorProto.FLOAT, ["batch", "length", sizes.vocabulary])
        )
        self.places()
        table = self.constant(EMBEDDING, self.weights[EMBEDDING])
        x, branch = self.node("Gather", table, "input_ids"), None
        for at in range(sizes.layers):
            layer = f"model.layers.{at}"
            y, x = self.norm(x, branch, f"{layer}.input_layernorm")
            y, x = self.norm(x, self.attention(y, at), f"{layer}.post_attention_layernorm")
            branch = self.mlp(y, f"{layer}.mlp")
        y = self.norm(x, branch, "model.norm")[0]
        logits = self.node("MatMul", y, self.node("Transpose", table))
        self.node("Cast", logits, outputs=["logits"], to=TensorProto.FLOAT)
        return self.model


def to_onnx(sizes: Sizes, weights: Mapping[str, Array], dtype: Any) -> onnx.ModelProto:
    """Its outputs are the logits, as float32, and then the cache in the order of the inputs."""
    return Builder(sizes, weights, dtype).build()


def empty_cache(sizes: Sizes, dtype: Any) -> dict[str, Any]:
    empty = np.zeros((1, sizes.shared_heads, 0, sizes.head), dtype)
    layers = range(sizes.layers)
    return {f"past_key_values.{at}.{part}": empty for at in layers for part in ("key", "value")}
