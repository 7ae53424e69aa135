"""ONNX's reference implementation, for the forms on which it is known to be right.

It illustrates the specification, and is silently wrong in places. So an op is listed here only with
cases in tests/host/test_reference.py, which compares it with onnxruntime.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from texelrt.errors import InputError, UnsupportedError
from texelrt.graph.convert import node_proto
from texelrt.graph.model import Node
from texelrt.graph.order import subgraphs
from texelrt.graph.schemas import find_schema

_WHOLE_OPS = """Abs Acos Acosh Adagrad Adam Add AffineGrid And ArgMax ArgMin ArrayFeatureExtractor
    Asin Asinh Atan Atanh Attention Bernoulli Binarizer BitCast BitShift BitwiseAnd BitwiseNot
    BitwiseOr BitwiseXor BlackmanWindow Ceil Celu CenterCropPad Clip Col2Im Compress Concat
    ConstantOfShape Conv Cos Cosh CumProd DFT DepthToSpace DequantizeLinear DequantizePacked Det Div
    Dropout Einsum Elu Equal Erf Exp Expand Expm1 EyeLike Flatten FlexAttention Floor Gather
    GatherElements GatherND GeGLU Gelu Gemm GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual
    GroupedMatMul HammingWindow HannWindow HardSigmoid HardSwish Identity ImageDecoder
    InstanceNormalization IsInf IsNaN LayerNormalization LeakyRelu Less LessOrEqual LinearAttention
    Log Log1p LogCumSumExp LpNormalization MatMul MatMulInteger Max Mean MeanVarianceNormalization
    Min Mish Mod Momentum Mul Neg NegativeLogLikelihoodLoss NonZero Not OneHot Or PRelu Pow
    RMSNormalization RandomNormal RandomNormalLike RandomUniform RandomUniformLike Range Reciprocal
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMin ReduceProd ReduceSum
    ReduceSumSquare Relu Reshape ReverseSequence RotaryEmbedding Round STFT ScatterElements
    ScatterND Selu SequenceMap Shape Shrink Sigmoid Sign Sin Sinh Size SoftmaxCrossEntropyLoss
    Softplus Softsign SpaceToDepth Split Sqrt Squeeze StringConcat Sub Sum SwiGLU Swish Tan Tanh
    ThresholdedRelu Tile TopK Transpose Trilu Unique Where Xor"""
# Ops that are right in some forms: a test of the node, its attributes, and its inputs.
_FORMS: dict[str, Callable[[Node, Mapping[str, Any], Sequence[Any]], Any]] = {
    **dict.fromkeys(_WHOLE_OPS.split(), lambda node, given, x: True),
    **dict.fromkeys(
        ("Hardmax", "LogSoftmax", "Softmax", "Unsqueeze"),  # it may give them their later meaning
        lambda node, given, x: node.opset >= 13 or given.get("axis") == -1 or _one_axis(given),
    ),
    **dict.fromkeys(
        ("CumSum", "ReduceMean"),  # it sums in the input's type, and its mean of nothing is NaN
        lambda node, given, x: x[0] is None or (x[0].dtype.char in "fd" and x[0].size),
    ),
    **dict.fromkeys(
        ("GRU", "LSTM", "RNN"),  # it ignores these
        lambda node, given, x: (
            not any([*node.inputs[4:5], *map(given.get, ("activations", "clip", "input_forget"))])
        ),
    ),
    "AveragePool": lambda node, given, x: (
        (not given.get("ceil_mode") or max(given.get("dilations", [1])) > 1)
        and (x[0] is None or _window_fits(given, x[0]))
    ),
    "BatchNormalization": lambda node, given, x: node.opset >= 14,
    "Cast": lambda node, given, x: given["to"] != onnx.TensorProto.STRING and _no_text(x),
    "CastLike": lambda node, given, x: _no_text(x),
    "ConvTranspose": lambda node, given, x: given.get("group", 1) == 1,
    "Pad": lambda node, given, x: (
        np.min(given.get("pads", 0 if x[1] is None else x[1]), initial=0) == 0
    ),
    "Resize": lambda node, given, x: x[3] is None or not _misses_a_tap(given, x[0], x[3]),
    "Scaler": lambda node, given, x: x[0] is None or x[0].dtype == np.float32,
    "Slice": lambda node, given, x: x[4] is None or (x[4] > 0).all(),
}
# What it raises for inputs that do not suit.
_FAILURES: tuple[type[Exception], ...] = (ArithmeticError, AssertionError, AttributeError, OSError)
_FAILURES += (ImportError, LookupError, MemoryError, NameError, RuntimeError, TypeError, ValueError)


def is_right(node: Node, inputs: Sequence[Any] = ()) -> bool:
    """With no inputs, whether it is right for some."""
    if node.op_type not in _FORMS or find_schema(node.op_type, node.domain, node.opset) is None:
        return False
    if any(name.startswith("\0") for name in node.attributes):  # a lowering made the node
        return False
    for inner in (each for graph in subgraphs(node) for each in graph.nodes):
        # Their inputs cannot be seen from here.
        if inner.op_type not in (*_WHOLE_OPS.split(), "Cast") or not is_right(inner):
            return False
    return bool(_FORMS[node.op_type](node, node.attributes, [*inputs, *[None] * 5]))


def _one_axis(given: Mapping[str, Any]) -> bool:
    return len(given.get("axes", ())) == 1


def _window_fits(given: Mapping[str, Any], x: Any) -> bool:
    reach = (np.array(given["kernel_shape"]) - 1) * given.get("dilations", 1)
    return bool((reach < x.shape[2:]).all())


def _no_text(inputs: Sequence[Any]) -> bool:
    return all(x is None or x.dtype.kind not in "OSU" for x in inputs)


def _misses_a_tap(given: Mapping[str, Any], x: Any, sizes: Any) -> bool:
    """Its taps are off by one where rounding makes a place just miss a whole number."""
    mode = given.get("coordinate_transformation_mode")
    for axis, new in zip(given.get("axes") or range(x.ndim), sizes.tolist(), strict=False):
        if (old := x.shape[axis]) and 1 < new <= 2**24:
            steps, scale, half = np.arange(new), new / old, 0.5 * (mode != "asymmetric")
            places = (steps + half) / scale - half
            if mode == "align_corners":
                places = steps * (old - 1) / (scale * old - 1)
            distances = np.abs(places - np.round(places))
            if ((distances > 0) & (distances < 1e-11)).any():
                return True
    return False


class Reference:
    def __init__(self, opsets: Mapping[str, int]) -> None:
        self._opsets = opsets
        self._evaluators: dict[Node, Any] = {}

    def _evaluator(self, node: Node, names: Sequence[str]) -> Any:
        from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

        if node not in self._evaluators:
            inputs, outputs = (
                [onnx.ValueInfoProto(name=name) for name in side if name]
                for side in (names, node.outputs)
            )
            graph = onnx.helper.make_graph([node_proto(node)], "host", inputs, outputs)
            try:
                opsets = {**self._opsets, node.domain: node.opset}
                self._evaluators[node] = ReferenceEvaluator(graph, opsets=opsets)
            except (RuntimeError, ValueError, ImportError) as error:
                raise UnsupportedError("") from error
        return self._evaluators[node]

    def run(self, node: Node, values: Mapping[str, Any]) -> dict[str, Any]:
        if not is_right(node, [values[name] if name else None for name in node.inputs]):
            raise UnsupportedError("")
        evaluator = self._evaluator(node, list(values))
        try:
            with np.errstate(all="ignore"):
                results = evaluator.run(None, dict(values))
        except TimeoutError:  # from a signal handler
            raise
        except _FAILURES as error:
            raise InputError(f"it failed on the host: {error}") from error
        results = [np.asarray(x) if isinstance(x, np.generic) else x for x in results]
        return dict(zip(filter(None, node.outputs), results, strict=False))
