"""Small models that between them need every schedule, and every instruction of the shader IR."""

import numpy as np

from support.gpu_tools import floats
from support.graph_tools import normal, parse
from support.small_models import convnet, encoder, sentences


def _indexing():
    model = parse(
        """g (float[n, 6] x, int64[m, 1] at, float[m, 6] rows)
            => (float[n, 6] put, float[n, 6] added, float[n, 6] sums, float[n, k] top) {
            put = ScatterND (x, at, rows)
            added = ScatterND <reduction = "add"> (x, at, rows)
            sums = CumSum (x, zero)
            top, places = TopK (x, three)
        }""",
        zero=np.array(0),
        three=np.array([3]),
    )
    at = np.random.default_rng(0).permutation(300)[:200, None]
    return model, {"x": floats(300, 6), "at": at, "rows": floats(200, 6)}


def _elementwise():
    model = parse(
        """g (float[n, 8] x, int64[n] wide, int8[8, 8] codes)
            => (float[n, 8] y, int64[n] product, float[8, n] turned) {
            e = Erf (x)  s = Sin (e)  y = Tanh (s)
            product = Mul (wide, wide)
            w = DequantizeLinear (codes, scale)  z = MatMul (x, w)  turned = Transpose (z)
        }""",
        scale=np.float32(0.5),
    )
    codes = (normal(8, 8) * 20).astype(np.int8)
    return model, {"x": floats(5, 8), "wide": np.arange(5) * 2**20, "codes": codes}


def cases():
    """Each model with its feeds and its precision."""
    yield encoder(), sentences(2, 8), "f32"
    yield encoder(), sentences(2, 8), "f16"
    yield convnet(), {"x": floats(2, 3, 6, 6)}, "f16"
    yield *_indexing(), "f32"
    yield *_elementwise(), "f32"
