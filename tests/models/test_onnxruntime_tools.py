"""Whatever onnxruntime's quantizer and optimizer make of a model runs on the GPU."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from support.gpu_tools import expected, floats, open_session, relative_error
from support.small_models import encoder, sentences
from support.written import written

pytestmark = pytest.mark.filterwarnings("ignore:the model is laid out")


def weights(**shapes):
    return {
        name: floats(*shape, seed=at) / np.float32(np.prod(shape[1:]) ** 0.5)
        for at, (name, shape) in enumerate(shapes.items())
    }


def image_model():
    nodes = """a = Conv<pads = [1, 1, 1, 1]>(x, first, bias) b = Relu(a)
        c = Conv<pads = [1, 1, 1, 1], group = 32>(b, depthwise) d = Clip(c, low, high)
        e = Conv(d, point) f = Add(e, b) g = LeakyRelu<alpha = 0.1>(f)
        h = GlobalAveragePool(g) i = Conv(h, gate) j = Sigmoid(i) k = Mul(g, j)
        l = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(k)
        m = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(g)
        n = Concat<axis = 1>(l, m) o = Resize<mode = "linear">(n, , twice)
        p = Pad(o, border) q = Conv<strides = [2, 2]>(p, last) r = HardSigmoid(q)
        z = Transpose<perm = [0, 2, 3, 1]>(r)
        s = GlobalMaxPool(q) t = Flatten(s) u = Gemm<transB = 1>(t, head, shift) y = Softmax(u)"""
    constants = weights(first=(32, 3, 3, 3), bias=(32,), depthwise=(32, 1, 3, 3), shift=(5,))
    constants |= weights(point=(32, 32, 1, 1), gate=(32, 32, 1, 1), last=(10, 64, 3, 3))
    constants |= weights(head=(5, 10)) | {"low": np.float32(0), "high": np.float32(6)}
    constants |= {"twice": np.float32([1, 1, 2, 2]), "border": np.int64([0, 0, 1, 1] * 2)}
    feeds = {"x": floats(2, 3, 8, 8)}
    return written(nodes, feeds, "y z", constants), feeds


def pyramid():
    nodes = """t = Transpose<perm = [0, 3, 1, 2]>(x) a = Conv<group = 2>(t, grouped)
        b = BatchNormalization(a, gain, shift, mean, variance) c = HardSwish(b)
        d = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">
            (c, , twice)
        e = Conv<dilations = [2, 2]>(d, narrow) f = Tanh(e) g = Conv(f, last) h = Sigmoid(g)
        y = Mul(g, h)"""
    constants = weights(grouped=(32, 16, 2, 2), narrow=(20, 32, 2, 2), last=(4, 20, 1, 1))
    constants |= weights(gain=(32,), shift=(32,), mean=(32,))
    constants |= {"variance": np.full(32, 2, np.float32), "twice": np.float32([1, 1, 2, 3])}
    feeds = {"x": floats(1, 5, 4, 32)}
    return written(nodes, feeds, "y", constants), feeds


def table_model():
    nodes = """a = Gemm<alpha = 0.5>(x, first, bias) b = Elu(a) c = MatMul(b, second)
        d = Add(c, shift)
        e = Softplus(d) f, g = Split<axis = 1, num_outputs = 2>(e) m = Greater(f, g)
        h = Where(m, f, g) i = Gemm<transB = 1>(h, third) j = Selu(i) k = Gemm(j, last)
        y = Softsign(k)"""
    feeds = {"x": floats(4, 6)}
    constants = weights(
        first=(6, 16), bias=(16,), shift=(16,), second=(16, 16), third=(3, 8), last=(3, 4)
    )
    return written(nodes, feeds, "y", constants), feeds


def recurrent():
    nodes = """e = Gather(table, ids)
        s, h = LSTM<hidden_size = 8, direction = "bidirectional">(e, w, r, bias)
        y = MatMul(s, head)"""
    feeds = {"ids": np.arange(10).reshape(5, 2)}
    constants = weights(table=(10, 6), w=(2, 32, 6), r=(2, 32, 8), bias=(2, 64), head=(8, 3))
    constants |= {name: constants[name] * 5 for name in "wr"}
    return written(nodes, feeds, "y h", constants), feeds


def fused_encoder():
    nodes = """e, n = com.microsoft.EmbedLayerNormalization
            (ids, , words, places, , gain, shift, mask)
        a = com.microsoft.Attention<num_heads = 2>(e, packed, bias, n)
        y = com.microsoft.SkipLayerNormalization(a, e, gain, shift)"""
    feeds = {name: x.astype(np.int32) for name, x in sentences(2, 6).items()}
    constants = weights(words=(50, 16), places=(8, 16), gain=(16,), shift=(16,))
    return written(nodes, feeds, "y", constants | weights(packed=(16, 48), bias=(48,))), feeds


MODELS = {
    "image": image_model,
    "pyramid": pyramid,
    "table": table_model,
    "recurrent": recurrent,
    "encoder": lambda: (encoder(), sentences(2, 6)),
    "fused encoder": fused_encoder,
}


class Samples(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.left = [feeds]

    def get_next(self):
        return self.left.pop() if self.left else None


def static(**options):
    return lambda path, feeds: quantization.quantize_static(
        path, path, Samples(feeds), extra_options=UNKNOWN_IS_FLOAT, **options
    )


def dynamic(**options):
    return lambda path, feeds: quantization.quantize_dynamic(
        path, path, extra_options=UNKNOWN_IS_FLOAT, **options
    )


UNKNOWN_IS_FLOAT = {"DefaultTensorType": onnx.TensorProto.FLOAT}
UNSIGNED = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
QUANTIZERS = {
    "floats": lambda path, feeds: None,
    "operators": static(quant_format=QuantFormat.QOperator, **UNSIGNED),
    "signed operators": static(quant_format=QuantFormat.QOperator, per_channel=True),
    "pairs": static(quant_format=QuantFormat.QDQ, **UNSIGNED),
    "signed pairs": static(quant_format=QuantFormat.QDQ, per_channel=True, reduce_range=True),
    "dynamic": dynamic(weight_type=QuantType.QUInt8),
    "signed dynamic": dynamic(per_channel=True, reduce_range=True),
}
QUICK = [("image", "floats", "ENABLE_ALL"), ("table", "operators", "DISABLE_ALL")]
CASES = [
    pytest.param(*case, marks=() if case in QUICK else pytest.mark.models)
    for model in MODELS
    for quantizer in QUANTIZERS
    for level in ("DISABLE_ALL", "ENABLE_ALL")
    for case in [(model, quantizer, level)]
]


def optimized(path, level):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_{level}")
    options.optimized_model_filepath = str(path.with_name("optimized.onnx"))
    options.log_severity_level = 4
    onnxruntime.InferenceSession(path, options)
    return onnx.load(options.optimized_model_filepath)


@pytest.mark.parametrize(("name", "quantizer", "level"), CASES)
def test_what_they_write(name, quantizer, level, tmp_path):
    model, feeds = MODELS[name]()
    path = tmp_path / "model.onnx"
    onnx.save(onnx.shape_inference.infer_shapes(model), path)
    QUANTIZERS[quantizer](path, feeds)
    model = onnx.load(path) if level == "DISABLE_ALL" else optimized(path, level)
    with open_session(model) as session:
        results = session.run(None, feeds)
    for got, want in zip(results, expected(model, feeds), strict=True):
        # A value next to a tie may take the other code, which is 1/255 of a range.
        assert relative_error(got, want) < (1e-5 if quantizer == "floats" else 1e-2)
