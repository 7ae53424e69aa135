"""The array API standard's main namespace on tensors, with some of NumPy's names besides.

Outside `texelrt.jit` each op is a submit. The default types are float32 and int64.
"""

# mypy: implicit-reexport
# ruff: noqa: F401
from math import e, inf, nan, pi

import ml_dtypes as _ml_dtypes
import numpy as _np

from texelrt.tensors import tensor as _tensor
from texelrt.tensors.arrays.creation import (
    arange,
    asarray,
    astype,
    eye,
    from_dlpack,
    full,
    full_like,
    linspace,
    meshgrid,
    ones,
    ones_like,
    tril,
    triu,
    zeros,
    zeros_like,
)
from texelrt.tensors.arrays.dtypes import Info as __array_namespace_info__
from texelrt.tensors.arrays.dtypes import can_cast, finfo, iinfo, isdtype, result_type
from texelrt.tensors.arrays.elementwise import (
    abs,
    acos,
    acosh,
    add,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    bitwise_and,
    bitwise_invert,
    bitwise_left_shift,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    ceil,
    clip,
    copysign,
    cos,
    cosh,
    divide,
    equal,
    exp,
    expm1,
    floor,
    floor_divide,
    greater,
    greater_equal,
    hypot,
    isclose,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    log,
    log1p,
    log2,
    log10,
    logaddexp,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    negative,
    nextafter,
    not_equal,
    positive,
    pow,
    reciprocal,
    remainder,
    round,
    sign,
    signbit,
    sin,
    sinh,
    sqrt,
    square,
    subtract,
    tan,
    tanh,
    trunc,
    where,
)
from texelrt.tensors.arrays.indexing import nonzero, take, take_along_axis
from texelrt.tensors.arrays.manipulation import (
    broadcast_arrays,
    broadcast_shapes,
    broadcast_to,
    concat,
    diagonal,
    expand_dims,
    flip,
    hstack,
    matrix_transpose,
    moveaxis,
    pad,
    permute_dims,
    ravel,
    repeat,
    reshape,
    roll,
    split,
    squeeze,
    stack,
    swapaxes,
    tile,
    unstack,
    vstack,
)
from texelrt.tensors.arrays.products import dot, einsum, matmul, outer, tensordot, trace, vecdot
from texelrt.tensors.arrays.reductions import (
    all,
    allclose,
    any,
    argmax,
    argmin,
    count_nonzero,
    cumulative_prod,
    cumulative_sum,
    diff,
    isin,
    max,
    mean,
    min,
    prod,
    std,
    sum,
    var,
)
from texelrt.tensors.arrays.sorting import (
    argsort,
    searchsorted,
    sort,
    unique_all,
    unique_counts,
    unique_inverse,
    unique_values,
)

__array_api_version__ = _tensor.API_VERSIONS[-1]

newaxis = None
bool, float16, float32 = map(_np.dtype, ("bool", "float16", "float32"))
int8, int16, int32, int64 = map(_np.dtype, ("int8", "int16", "int32", "int64"))
uint8, uint16, uint32, uint64 = map(_np.dtype, ("uint8", "uint16", "uint32", "uint64"))
bfloat16 = _np.dtype(_ml_dtypes.bfloat16)
float64 = _np.dtype("float64")  # it has no GPU form, so its ops run on the host

empty, empty_like = zeros, zeros_like
conj = real = positive  # no tensor is complex
imag = zeros_like

# NumPy's own names
absolute, array, concatenate, mod, power, transpose = (
    abs,
    asarray,
    concat,
    remainder,
    pow,
    permute_dims,
)
arccos, arcsin, arctan, arctan2 = acos, asin, atan, atan2
cumprod, cumsum, unique = cumulative_prod, cumulative_sum, unique_values
